"""`load_instance`: tells a file's format from its content, and hands it to that format's reader."""

from __future__ import annotations

import json
import os
import pickle
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import documents, fields, pickles, uai
from .circuits import amplitudes
from .instance import Instance
from .qasm import read_qasm
from .qsim import read_qsim

MAX_JSON_BYTES = 64 << 20
MAX_PICKLE_BYTES = 2 << 30  # pickles hold the operands' values
MAX_SAVED_BYTES = 3 << 30  # and so do our own files, in base64

JSON, PICKLE, UAI = "a JSON file", "a pickle", "a UAI model"
QASM, QSIM = "an OpenQASM circuit", "a qsim circuit"

#: How each text format begins, after blank lines and comments.
_OPENINGS = {
    JSON: r"[{\[]",
    UAI: r"(?i)(MARKOV|BAYES)\b",
    QASM: r"(OPENQASM|include|qreg)\b",
    QSIM: r"\d+[ \t]*(#.*)?\s*\n(\s*#.*\n)*\s*\d+[ \t]+[A-Za-z]",
}
_COMMENTS = re.compile(r"(\s*(#|//).*)*\s*")
#: The keywords of `load_instance` that each format takes.
_KEYWORDS = {
    JSON: ["sizes"],
    PICKLE: [],
    UAI: ["evidence"],
    QASM: ["bitstring", "open_qubits"],
    QSIM: ["bitstring", "open_qubits"],
}
#: How the files begin that are most often mistaken for an instance.
_OTHERS = {
    rb"\s*\Z": "empty",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed: unpack it first",
    rb"PK\x03\x04": "a zip archive, such as numpy.savez and torch.save write",
    rb"\x93NUMPY": "a NumPy array (.npy), which has no equation",
    rb"\x89HDF|HDF5-based Julia": "an HDF5 or JLD2 file",
    rb"MATLAB": "a MATLAB file",
    rb"%PDF": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the file with git lfs pull",
    rb"(?i)\s*<(!doctype html|html)": "an HTML page: download the raw file",
    rb"\s*<": "XML",
    rb"\([VX]": "a pickle of protocol 0 or 1: save it with protocol 2 or later",
    rb"\s*network\b": "a Bayesian network in BIF: convert it to UAI",
    rb"[\d\s]+\Z": "a list of numbers, such as the evidence of a UAI model",
    rb"\s*[\w,. ]+->": "an equation without shapes",
    rb"(?s).*[\x00-\x08]": "binary data",
}


class InstanceError(ValueError):
    """A file that is not a valid instance. The message is one line and starts with its name."""


def load_instance(
    file: str | os.PathLike[str],
    *,
    evidence: str | os.PathLike[str] | Mapping[int, int] | None = None,
    bitstring: str | Sequence[int] | None = None,
    open_qubits: Iterable[int] | None = None,
    sizes: int | Mapping[Any, int] | None = None,
) -> Instance:
    """Read a network in JSON, an einsum benchmark pickle, a UAI model or a quantum circuit.

    The format is told from the content. A pickle cannot run code. Raises `InstanceError` for a
    broken or oversized file, and `OSError` as `open` does.

    Args:
        evidence: For a UAI model, an evidence file, or each observed variable's value.
        bitstring: For a circuit, the bits of the amplitude, qubit 0 first. The default is zeros.
        open_qubits: For a circuit, the qubits that become the axes of the result, in this order.
        sizes: For an OMEinsum tree, which records no extents: one for all labels, or one for each.
    """
    path = Path(file)
    given = dict(evidence=evidence, bitstring=bitstring, open_qubits=open_qubits, sizes=sizes)
    try:
        kind, content = read_file(path)
        for keyword, value in given.items():
            if value is not None and keyword not in _KEYWORDS[kind]:
                raise ValueError(f"it is {kind}, which takes no {keyword}")
        if kind == JSON:
            instance = documents.from_document(path.stem, content, sizes)
        elif kind == PICKLE:
            instance = _from_pickle(path.stem, content)
        elif kind == UAI:
            instance = uai.read_model(path.stem, content, _observed(evidence))
        else:
            circuit = read_qasm(content, path.parent) if kind == QASM else read_qsim(content)
            instance = amplitudes(path.stem, circuit, bitstring, open_qubits)
        _check(instance)
    except ValueError as error:
        raise InstanceError(f"{path}: {' '.join(str(error).split())}") from None
    return instance


def read_file(path: Path) -> tuple[str, Any]:
    """The file's format, and its parsed JSON, its unpickled value or its text."""
    data = _read_bytes(path)
    if data.startswith(pickle.PROTO):
        return PICKLE, pickles.loads(data)
    text = _decode(data)
    start = _COMMENTS.match(text).end()  # type: ignore[union-attr]
    head = text[start : start + 4096]
    kind = next((kind for kind, opening in _OPENINGS.items() if re.match(opening, head)), None)
    kind = kind or {".qsim": QSIM, ".qasm": QASM, ".uai": UAI}.get(path.suffix.lower())
    if kind == JSON:
        return JSON, _parse_json(data)
    if kind is None:
        others = (what for opening, what in _OTHERS.items() if re.match(opening, data[:512]))
        what = next(others, f"text that begins {reprlib.repr(head.splitlines()[:1] or '')[1:-1]}")
        raise ValueError(f"not valid JSON, nor a pickle, model or circuit. It seems to be {what}")
    return kind, text


def _read_bytes(path: Path) -> bytes:
    if path.is_dir():  # for which Windows would report a denied permission
        raise IsADirectoryError(f"{path} is a directory")
    with path.open("rb") as stream:
        head = stream.peek(100)[:100]
        limit, kind = MAX_JSON_BYTES, "text files"
        if head.startswith(pickle.PROTO):
            limit, kind = MAX_PICKLE_BYTES, "pickles"
        elif documents.VERSION_KEY.encode() in head:
            limit, kind = MAX_SAVED_BYTES, "saved instances"
        size = os.fstat(stream.fileno()).st_size
        # A pipe reports no size, so the read is bounded as well.
        if size > limit or len(data := stream.read((size or limit) + 1)) > limit:
            raise ValueError(f"larger than the limit of {limit >> 20} MiB for {kind}")
    return data


def _decode(data: bytes) -> str:
    """Outside JSON only comments go beyond ASCII, so a byte that cannot be decoded is harmless."""
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))


def _parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        python = re.match(rb"\s*{\s*'", data) and ". It seems to be a Python dict: use json.dump"
        raise ValueError(f"not valid JSON: {error}{python or ''}") from None


def _observed(evidence: str | os.PathLike[str] | Mapping[int, int] | None) -> Mapping[int, int]:
    if evidence is None or isinstance(evidence, Mapping):
        return evidence or {}
    try:
        return uai.read_evidence(_decode(_read_bytes(Path(evidence))))
    except ValueError as error:
        raise ValueError(f"the evidence file {evidence}: {error}") from None


def _from_pickle(name: str, content: Any) -> Instance:
    if not isinstance(content, tuple | list) or len(content) != 4:
        raise ValueError("the pickle must hold (format_string, tensors, path_meta, result_sum)")
    equation, stored, metas, _ = content
    tensors = fields.rows(pickles.to_array, stored, "tensors")
    paths = {}
    for key, meta in zip(("opt_size", "opt_flops"), fields.each(fields.items, metas, "path_meta")):
        paths[key] = fields.path(meta[0] if meta else None, f"the {key} path")
    return Instance(
        name=name,
        equation=fields.text(equation, "format_string"),
        shapes=tuple(tensor.shape for tensor in tensors),
        dtype=np.result_type(bool, *{tensor.dtype for tensor in tensors}).name,
        paths=paths,
        tensors=tensors,
    )


def _check(instance: Instance) -> None:
    """Raise `ValueError` unless the fields agree with each other."""
    if not instance.shapes:
        raise ValueError("there are no operands")
    count = len(instance.network.inputs)
    for key in ("strides", "gpu_shapes"):
        rows = getattr(instance, key)
        if rows is not None and list(map(len, rows)) != list(map(len, instance.shapes)):
            raise ValueError(f"{key} must have one entry for each entry of shapes")
    if instance.order not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be C, F, A or K, not {reprlib.repr(instance.order)}")
    labels = set(map(str, instance.network.names))
    if not labels.issuperset(instance.variables):
        raise ValueError("variables must be labels of the equation")
    for name, blocks in instance.sliced.items():
        if not labels.issuperset(blocks) or 0 in blocks.values():
            raise ValueError(f"the slices of path {name!r} need known labels and blocks from 1 up")
    for name, path in instance.paths.items():
        live = count
        for number, step in enumerate(path):
            if not step or len(set(step)) < len(step) or not all(0 <= i < live for i in step):
                raise ValueError(
                    f"step {number} of path {name!r} is {reprlib.repr(step)}, "
                    f"but needs distinct positions below {live}"
                )
            live -= len(step) - 1
        if live != 1:
            raise ValueError(f"path {name!r} leaves {live} operands instead of 1")
