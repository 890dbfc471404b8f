"""The interpreter's objects by their addresses. These functions only ever run compiled."""

from __future__ import annotations

from .prelude import (
    LIST_WORDS,
    OWNED,
    RAISED,
    allocate,
    c_call,
    context,
    new_list,
    peek,
    poke,
    raw,
)

#: The part of the C API that compiled code calls.
API = """PyObject_Size PySequence_GetItem PyLong_AsLongLong PyFloat_AsDouble PyLong_FromLongLong
PyFloat_FromDouble PyTuple_New PyBytes_FromStringAndSize PyDict_GetItem Py_IncRef Py_DecRef
PyErr_Occurred PyErr_Clear PyObject_CallObject PyObject_Hash PyType_GetFlags PyObject_Vectorcall
PyObject_GetAttr PyObject_GetItem PyObject_IsTrue""".split()

#: Words of an object: its type ends its header, which a tuple's length follows; a tuple's items.
_HEADER = object.__basicsize__ // 8
TUPLE_ITEMS = tuple.__basicsize__ // 8
#: The fields of an array that NumPy's C API fixes.
_RANK, _SHAPE, _STRIDES, _DTYPE = _HEADER + 1, _HEADER + 2, _HEADER + 3, _HEADER + 5
#: `Py_TPFLAGS_TUPLE_SUBCLASS`.
_TUPLE_FLAG = 1 << 26
_C_INT = (1 << 32) - 1


def checked(address: int) -> int:
    """Without an object there is an exception, which goes to the caller."""
    if not address:
        poke(context(), RAISED, 1)
        raise RuntimeError
    return address


def owned(address: int) -> int:
    link = allocate(2)
    poke(link, 0, checked(address))
    poke(link, 1, peek(context(), OWNED))
    poke(context(), OWNED, link)
    return address


def release_owned() -> None:
    link = peek(context(), OWNED)
    while link:
        c_call("Py_DecRef", peek(link, 0))
        link = peek(link, 1)


def type_of(address: int) -> int:
    return peek(address, _HEADER - 1)  # type: ignore[no-any-return]


def is_true(address: int) -> int:
    truth: int = c_call("PyObject_IsTrue", address) & _C_INT
    checked(truth != _C_INT)
    return truth


def borrowed_get(dictionary: int, key: int, default: int) -> int:
    boxed = checked(c_call("PyLong_FromLongLong", key))
    found = c_call("PyDict_GetItem", dictionary, boxed)
    c_call("Py_DecRef", boxed)
    return c_call("PyLong_AsLongLong", found) if found else default  # type: ignore[no-any-return]


def read_items(sequence: int) -> int:
    """A list of the objects in a tuple or a list, which keeps them alive."""
    if c_call("PyType_GetFlags", type_of(sequence)) & _TUPLE_FLAG:
        return _copied(sequence + 8 * TUPLE_ITEMS, peek(sequence, _HEADER))
    length = c_call("PyObject_Size", sequence)
    if length < 0:
        raise TypeError
    items = [checked(c_call("PySequence_GetItem", sequence, i)) for i in range(length)]
    for item in items:
        c_call("Py_DecRef", item)
    return raw(items)  # type: ignore[no-any-return]


def _copied(address: int, count: int) -> int:
    header = new_list(count, count)
    for i in range(count):
        poke(header, LIST_WORDS + i, peek(address, i))
    return header


def new_tuple(length: int) -> int:
    return checked(c_call("PyTuple_New", length))


def put_item(made: int, index: int, item: int) -> None:
    poke(made, TUPLE_ITEMS + index, checked(item))


def shape_of(array: int) -> int:
    return _copied(peek(array, _SHAPE), peek(array, _RANK) & _C_INT)


def strides_of(array: int) -> int:
    return _copied(peek(array, _STRIDES), peek(array, _RANK) & _C_INT)


def dtype_of(array: int) -> int:
    return peek(array, _DTYPE)  # type: ignore[no-any-return]
