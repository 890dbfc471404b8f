"""Running engines over cases, with results that can be saved, resumed and reused."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import importlib.metadata
import json
import math
import platform
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import joblib

from .cases import Case
from .engines import CPU_PEERS, ENGINES, GPU_PEERS, is_ours
from .measure import Run
from .worker import Worker

#: By case key, then by engine.
Runs = dict[str, dict[str, Run]]


def add_arguments(parser: argparse.ArgumentParser, budget: float, rounds: int) -> None:
    """The options that every benchmark on this harness has."""
    add = parser.add_argument
    add("--device", default="cpu", help="cpu, cuda, xpu, cuda:1, ...")
    add("--tensors", action="store_true", help="give strided_einsum tensors rather than arrays")
    add("--threads", type=int, default=joblib.cpu_count(), help="default: %(default)s")
    add("--peers", type=names, help=f"default: {','.join(CPU_PEERS)}; on a GPU those on torch")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="names to keep, such as 'lm_*'")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="names to leave out")
    add("--piece", default="1/1", metavar="I/N", help="keep every Nth case, from the Ith")
    add("--budget", type=float, default=budget, help="seconds of timed calls per case and engine")
    add("--rounds", type=int, default=rounds, help="of timing us and the fastest peer in turn")
    add("--timeout", type=float, default=60, help="seconds after which a call is given up")
    add("--stop-after", type=float, default=math.inf, metavar="SECONDS", help="then use --resume")
    add("--save", type=Path, metavar="JSON", help="write the results here as they come")
    add("--resume", action="store_true", help="keep all that the --save file holds")
    add("--reuse", type=Path, nargs="+", default=[], metavar="JSON", help="take peers' times here")
    add("--peers-only", action="store_true", help="do not run strided_einsum")


def names(text: str) -> list[str]:
    """An argparse type: engines, separated by commas."""
    engines = [name for name in text.split(",") if name]
    for name in engines:
        if name not in ENGINES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(ENGINES)}")
    return engines


def peers(args: argparse.Namespace) -> Sequence[str]:
    if args.peers is not None:
        return args.peers
    return CPU_PEERS if args.device == "cpu" else GPU_PEERS


def on_library(args: argparse.Namespace, engine: str) -> str:
    """Our `engine` on arrays or on tensors, as the options ask."""
    return f"{engine}+torch" if args.tensors or args.device != "cpu" else engine


def select(args: argparse.Namespace, cases: Iterable[Case]) -> list[Case]:
    def matches(case: Case, patterns: list[str]) -> bool:
        return any(fnmatch.fnmatchcase(case.instance.name, pattern) for pattern in patterns)

    piece, pieces = map(int, args.piece.split("/"))
    kept = [case for case in cases if matches(case, args.only) and not matches(case, args.skip)]
    return kept[piece - 1 :: pieces]


class Session:
    """The runs so far. `complete` turns false once `--stop-after` has cut one off."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.runs: Runs = {}
        self.summary: dict[str, Any] = {}
        self.complete = True
        self.machine = _machine(args.device)
        self._disturbed = 0
        self._deadline = time.monotonic() + args.stop_after
        for file in args.reuse:
            self._load(file, resuming=False)
        if args.resume and args.save and args.save.exists():
            self._load(args.save, resuming=True)

    def _load(self, file: Path, resuming: bool) -> None:
        saved = json.loads(file.read_bytes())
        if saved["machine"]["hardware"] != self.machine["hardware"]:
            print(f"warning: {file} is from {saved['machine']['hardware']}", file=sys.stderr)
        for key, runs in saved["runs"].items():
            for engine, run in runs.items():
                if _is_disturbed(run) or (is_ours(engine) and not resuming):
                    continue
                self.runs.setdefault(key, {})[engine] = run

    def run(self, engine: str, cases: Iterable[Case]) -> None:
        """Measure `engine` on those of `cases` that it applies to and has no run for."""
        with contextlib.closing(Worker(engine, self.args.budget, self.args.timeout)) as worker:
            for case in cases:
                runs = self.runs.setdefault(case.key, {})
                if engine in runs or not ENGINES[engine].applies(case):
                    continue
                if time.monotonic() > self._deadline:
                    self.complete = False
                    return
                rivals = peers(self.args) if engine in peers(self.args) else ()
                times = [runs.get(name, {}).get("seconds", math.inf) for name in rivals]
                run = runs[engine] = worker.measure(case, best=min(times, default=math.inf))
                self._disturbed += _is_disturbed(run)
                if sys.stderr.isatty():
                    outcome = run.get("error") or f"{run['seconds'] * 1e3:.4g} ms"
                    print(f"{engine}: {case.instance.name}: {outcome}", file=sys.stderr)
                self.save()

    def alternate(self, matches: Iterable[tuple[Case, Sequence[str]]], rounds: int) -> None:
        """Time each case's engines again, in turn, so that a drifting host treats them alike."""
        with contextlib.ExitStack() as stack:
            workers = {name: Worker(name, self.args.budget, self.args.timeout) for name in ENGINES}
            for worker in workers.values():
                stack.callback(worker.close)
            for case, engines in matches:
                runs = self.runs[case.key]
                if all(runs[name].get("alternated") for name in engines):
                    continue
                if time.monotonic() > self._deadline:
                    self.complete = False
                    return
                turns = [[workers[name].measure(case) for name in engines] for _ in range(rounds)]
                for name, own in zip(engines, zip(*turns)):
                    own = sorted(own, key=lambda run: run.get("seconds", -1))
                    kept = {"alternated": True, "first_seconds": runs[name].get("first_seconds")}
                    runs[name] = own[0 if "error" in own[0] else rounds // 2] | kept
                self.save()

    def save(self) -> None:
        if self.args.save:
            content = {"machine": self.machine, "summary": self.summary, "runs": self.runs}
            draft = self.args.save.with_name(self.args.save.name + ".part")
            draft.write_text(json.dumps(content))
            draft.replace(self.args.save)

    def finish(self, faults: int) -> int:
        """The exit status: 1 if strided_einsum failed or disagreed, 3 if cases are left."""
        self.save()
        if self._disturbed:
            print(f"Other processes disturbed {self._disturbed} timings; --resume repeats those.")
        if not self.complete:
            print("Stopped before the end: add --resume to go on.")
        return 1 if faults else 0 if self.complete else 3


def _is_disturbed(run: Run) -> bool:
    return run.get("load", 0) > 0.15


def _machine(device: str) -> dict[str, Any]:
    if device != "cpu":
        import torch

        hardware = torch.get_device_module(torch.device(device)).get_device_name(device)
    elif sys.platform == "linux":
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = models[0] if models else platform.machine()
    else:
        hardware = platform.processor()
    versions = {}
    for package in ("strided-einsum", "numpy", "torch", "opt_einsum", "cotengra", "pytblis"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"hardware": hardware, "versions": versions}
