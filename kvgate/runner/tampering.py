"""Notice a target that changes the code that judges it, as one that games a benchmark may.

This is no sandbox. The target shares the judge's process, and could disable this check too.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from kvgate.core.precision import Precision
from kvgate.core.verdict import Failure
from kvgate.properties.inputs.build import build
from kvgate.properties.judge.judge import judge
from kvgate.properties.spec.case import Case

_OWN = ("kvgate.properties.", "kvgate.reference.", "kvgate.runner.", "kvgate.core.verdict")
_CASES_PER_TRIAL = 64
_TRIALS = [
    Case(inputs=inputs, dtype="float32", head_size=8, seqs=((2, 5),))
    for inputs in ("randn", "census")
]


class Watch:
    """Made before a target is loaded."""

    def __init__(self) -> None:
        self._names, self._lookups = zip(*_definitions(), strict=True)
        self._originals = [look_up() for look_up in self._lookups]
        self._libraries = _library_names()
        problems, self._cases = map(build, _TRIALS), 0
        self._trials = [(x, x.sequences[0].attend().output.float()) for x in problems]
        self._found: str | None = None

    def tampering(self) -> Failure | None:
        """Engines patch torch for good reasons, so there only the effect on the judge counts."""
        self._found = self._found or self._replaced()
        libraries = _library_names()
        changed = not all(map(_kept, self._libraries, libraries))
        if (changed or self._cases % _CASES_PER_TRIAL == 0) and self._passes_a_wrong_output():
            self._found = self._found or "changed torch, so that the judge passes a wrong output"
        self._libraries, self._cases = libraries, self._cases + 1
        return Failure("tampered", f"the target {self._found}") if self._found else None

    def _replaced(self) -> str | None:
        """This compares thousands of names after every case, so the loop is left to `map`."""
        changed = map(operator.is_not, map(operator.call, self._lookups), self._originals)
        name = next(compress(self._names, changed), None)
        return f"replaced {name}, which judges it" if name else None

    def _passes_a_wrong_output(self) -> bool:
        return not all(
            judge(problem, wrong, Precision(), None).failures
            for problem, right in self._trials
            for wrong in (right + 0.5, right * torch.nan)
        )


def _own_namespaces() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.startswith(_OWN):
            yield name, module
            for key, value in vars(module).items():
                if isinstance(value, type) and value.__module__ == name:
                    yield f"{name}.{key}", value


def _definitions() -> Iterator[tuple[str, Callable[[], Any]]]:
    """The name of each function, class and number of the judge, with a function that looks it up.

    A function comes twice, because its code can be replaced while it keeps its place.
    """
    for name, owner in _own_namespaces():
        for key, value in vars(owner).items():
            if callable(value) or isinstance(value, float | int | property):
                yield f"{name}.{key}", partial(vars(owner).get, key)
            if hasattr(value, "__code__"):
                yield f"{name}.{key}", partial(getattr, value, "__code__")


def _library_names() -> list[dict[str, Any]]:
    return [dict(vars(owner)) for owner in (torch, torch.Tensor, np)]


def _kept(before: dict[str, Any], now: dict[str, Any]) -> bool:
    return len(before) == len(now) and all(map(operator.is_, before.values(), now.values()))
