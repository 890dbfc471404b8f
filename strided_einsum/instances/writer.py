"""Saves an instance with its paths and slices: strided-rs's JSON, with a version and more keys."""

from __future__ import annotations

import json
import os
import shutil
import uuid
from pathlib import Path

from .instance import Instance

#: The key and the value that mark our files. Readers refuse a later version.
VERSION_KEY, VERSION = "strided_einsum_version", 1


def save_instance(instance: Instance, file: str | os.PathLike[str]) -> None:
    """Write what `load_instance` reads back, except operand values.

    If writing fails, an existing file stays as it was.
    """
    paths = {
        name: {"path": path, "sliced": dict(instance.sliced.get(name, {}))}
        for name, path in instance.paths.items()
    }
    document = {
        VERSION_KEY: VERSION,
        "name": instance.name,
        "format_string": instance.equation,
        "shapes": instance.shapes,
        "dtype": instance.dtype,
        "strides": instance.strides,
        "order": instance.order,
        "gpu_shapes": instance.gpu_shapes,
        "paths": paths,
    }
    lines = [f' "{key}": {json.dumps(v)}' for key, v in document.items() if v is not None]
    _replace(Path(file), "{\n" + ",\n".join(lines) + "\n}\n")


def _replace(file: Path, text: str) -> None:
    if file.exists() and not file.is_file():  # a pipe or a device, which must not be replaced
        file.write_text(text)
        return
    target = file.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
