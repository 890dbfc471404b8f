"""Print each step's shape, kernel, copies and predicted cost, without contracting."""

from __future__ import annotations

import argparse

import strided_einsum as se

from .source import add_plan_arguments, add_source_arguments, plan_options, read_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_plan_arguments(parser)


def main(args: argparse.Namespace) -> int:
    instance = read_source(args)
    options = plan_options(args, instance)
    print(
        se.plan(instance.equation, *instance.shapes, shapes=True, dtype=instance.dtype, **options)
    )  # type: ignore[attr-defined]
    return 0
