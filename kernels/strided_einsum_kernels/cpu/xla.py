"""The entry from XLA's foreign function interface into a program. It never enters Python.

The call's one attribute is a `message`. Its operands and then its results are the tensors.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from . import allocator, jit, launch, platform, teams
from .entry import begin
from .ir import WORD, Function, Value
from .ops import pointed

#: The version of the interface that has all that is used here. Later ones only add to it.
MAJOR, MINOR = 0, 1
#: The word of each field in the structs of XLA's `c_api.h`, whose names begin with `XLA_FFI_`.
FIELDS = {
    "CallFrame.extension_start": 1,
    "CallFrame.api": 2,
    "CallFrame.args.size": 7,
    "CallFrame.args.args": 9,
    "CallFrame.rets.size": 12,
    "CallFrame.rets.rets": 14,
    "CallFrame.attrs.attrs": 20,
    "Buffer.data": 3,
    "ByteSpan.ptr": 0,
    "Extension_Base.type": 1,
    "Metadata_Extension.metadata": 3,
    "Metadata.api_version.struct_size": 1,
    "Metadata.api_version.extension_start": 2,
    "Metadata.api_version.major_version": 3,  # and in its upper half the minor one
    "Metadata.traits": 4,
    "Api.XLA_FFI_Error_Create": 6,
    "Error_Create_Args.message": 2,
    "Error_Create_Args.errc": 3,
}
CONSTANTS = {
    "Extension_Metadata": 1,
    "Error_Code_RESOURCE_EXHAUSTED": 8,
    "Api_Version_STRUCT_SIZE": 24,
    "Error_Create_Args_STRUCT_SIZE": 28,
}
_NO_MEMORY = b"strided_einsum has no memory for its workspace"
#: The words of a message. The program follows them, and the bytes of each result follow that.
_TEAM, _WORKSPACE_BYTES, _CODE_BYTES, _HEAP, _MALLOC, _FREE, _ERROR = range(7)
_HEADER = struct.Struct("=6Q80s")
_PAGE_BYTES = 4096


def message(code: bytes, team: int, workspace_bytes: int, result_bytes: Sequence[int]) -> bytes:
    """A program, and all else that its run needs. Its addresses hold in this process alone."""
    header = _HEADER.pack(team, workspace_bytes, len(code), *allocator.heap_functions(), _NO_MEMORY)
    return header + code + struct.pack(f"={len(result_bytes)}Q", *result_bytes)


@jit.kernel(1)
def handler(f: Function) -> None:
    """An `XLA_FFI_Handler`. At its registration XLA calls it once to ask for its version."""
    (call,), error = f.arguments, f.stack(1)
    extension, error[0] = call[FIELDS["CallFrame.extension_start"]], 0
    kind = f.value_if(
        extension.compare("ne", 0),
        lambda: f.load("i32", extension + WORD * FIELDS["Extension_Base.type"]),
        Value(f, "i32", "0"),
    )
    for is_question in f.branches(kind.compare("eq", CONSTANTS["Extension_Metadata"])):
        if is_question:
            _answer(f, extension[FIELDS["Metadata_Extension.metadata"]])
        else:
            _execute(f, call, error)
    f.result = error[0]


def _answer(f: Function, metadata: Value) -> None:
    metadata[FIELDS["Metadata.api_version.struct_size"]] = CONSTANTS["Api_Version_STRUCT_SIZE"]
    metadata[FIELDS["Metadata.api_version.extension_start"]] = 0
    metadata[FIELDS["Metadata.api_version.major_version"]] = MAJOR | MINOR << 32
    f.store(Value(f, "i32", "0"), metadata + WORD * FIELDS["Metadata.traits"])


def _execute(f: Function, call: Value, error: Value) -> None:
    header = call[FIELDS["CallFrame.attrs.attrs"]][0][FIELDS["ByteSpan.ptr"]]
    program, size_bytes = header + _HEADER.size, header[_WORKSPACE_BYTES] + _PAGE_BYTES
    block = _call(f, header[_MALLOC], header[_HEAP], size_bytes)
    for has_memory in f.branches(block.compare("ne", 0)):
        if not has_memory:
            error[0] = _out_of_memory(f, call[FIELDS["CallFrame.api"]], header + WORD * _ERROR)
            continue
        workspace = (block + (_PAGE_BYTES - 1)).op("and", -_PAGE_BYTES)
        _, frame = begin(f, program, workspace, f.word(0))
        slots = frame + WORD * launch.TENSORS
        for name in ("args", "rets"):
            count, buffers = [call[FIELDS[f"CallFrame.{name}.{x}"]] for x in ("size", name)]
            with f.when(count.compare("ne", 0)), f.loop(0, count) as buffer:
                slots[buffer.index] = buffers[buffer.index][FIELDS["Buffer.data"]]
                if name == "rets":  # XLA's are fresh pages, which take longer to fault than to fill
                    own_bytes = (program + header[_CODE_BYTES])[buffer.index]
                    with f.when(own_bytes.compare("uge", allocator.HUGE_BYTES)):
                        platform.advise_huge_pages(f, slots[buffer.index], own_bytes)
            slots += count * WORD
        op, is_main = pointed(program, launch.OP), Value(f, "i1", "false")
        teams.run(f, header[_TEAM], op, frame, is_main, has_gil=False)
        f.call_address(header[_FREE], header[_HEAP], block, size_bytes)


def _out_of_memory(f: Function, api: Value, text: Value) -> Value:
    arguments = f.stack(4)
    arguments[0], arguments[1] = CONSTANTS["Error_Create_Args_STRUCT_SIZE"], 0
    arguments[FIELDS["Error_Create_Args.message"]] = text
    arguments[FIELDS["Error_Create_Args.errc"]] = CONSTANTS["Error_Code_RESOURCE_EXHAUSTED"]
    return _call(f, api[FIELDS["Api.XLA_FFI_Error_Create"]], arguments)


def _call(f: Function, address: Value, *arguments: Value) -> Value:
    return f.emit("i64", f"call i64 {f.pointer(address).name}({', '.join(map(str, arguments))})")
