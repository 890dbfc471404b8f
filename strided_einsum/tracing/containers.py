"""Walks the lists, tuples and dictionaries that a traced function takes and returns."""

from __future__ import annotations

import copy
import gc
from collections import deque
from collections.abc import Callable
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .stand_ins import is_stand_in

#: How far into an object of another class a stand-in is looked for.
_DEPTH = 4


def mapped(function: Callable[[Any], Any], tree: Any, made: list[Any] | None = None) -> Any:
    """A copy of `tree` with `function` applied to all in it that is no container.

    `made` gets each container that can be changed, old or new, and its `contents`.
    """
    kind = type(tree)
    if not issubclass(kind, _CONTAINERS):
        return function(tree)
    parts = [
        function(x) if type(x) is np.ndarray else mapped(function, x, made)
        for x in (tree.values() if issubclass(kind, dict) else tree)
    ]
    if issubclass(kind, tuple):
        return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
    new: Any = parts if kind is list else dict(zip(tree, parts)) if kind is dict else None
    if new is None:
        new = copy.copy(tree)
        for key, part in zip(tree if issubclass(kind, dict) else range(len(tree)), parts):
            new[key] = part
    if made is not None:
        made += [(x, contents(x)) for x in (tree, new)]
    return new


_CONTAINERS = list, tuple, dict, deque


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def has_changed(container: Any, before: list[Any]) -> bool:
    """Whether an item has been added, replaced or moved since the `contents` were `before`."""
    now = contents(container)
    return len(now) != len(before) or not all(map(is_, now, before))


def hides_stand_in(value: Any) -> bool:
    """Whether an object that is no container refers to a stand-in."""
    level = [value]
    for _ in range(_DEPTH):
        opaque = type, ModuleType, FunctionType
        level = gc.get_referents(*[x for x in level if not issubclass(type(x), opaque)])
        if any(map(is_stand_in, level)):
            return True
    return False
