"""Contract an instance and report its time, arithmetic rate and memory."""

from __future__ import annotations

import argparse

import strided_einsum as se

from .source import add_plan_arguments, add_source_arguments, plan_options, read_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_plan_arguments(parser)


def main(args: argparse.Namespace) -> int:
    instance = read_source(args)
    print(se.einsum(instance.equation, *instance.operands(), **plan_options(args, instance)))  # type: ignore[attr-defined]
    return 0
