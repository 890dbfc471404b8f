"""Contraction problems: read from files or generated."""

from .generators import (
    GENERATORS,
    generate,
    lattice,
    mps,
    random_circuit,
    random_pair,
    random_regular,
)
from .instance import Instance
from .readers import InstanceError, load_instance
from .writer import save_instance

__all__ = [
    "GENERATORS",
    "Instance",
    "InstanceError",
    "generate",
    "lattice",
    "load_instance",
    "mps",
    "random_circuit",
    "random_pair",
    "random_regular",
    "save_instance",
]
