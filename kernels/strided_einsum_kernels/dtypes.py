"""The kinds of dtype, in the order in which one holds the values of another."""

KINDS = ("bool", "int", "float", "complex")


def kind(dtype: str) -> int:
    """The position of a dtype's kind in `KINDS`."""
    return next(i for i, name in enumerate(KINDS) if name in dtype)
