"""Notice a target that changes the code that judges it, as one that games a benchmark may.

This is no sandbox. The target shares the judge's process, and could disable this check too.
"""

import operator
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from kvgate.core.verdict import Failure
from kvgate.properties import operations

_WATCHED = ("kvgate.properties.", "kvgate.reference.", "kvgate.runner.", "kvgate.core.verdict")
_CASES_PER_SELF_TEST = 64


class _Snapshot:
    """Detects a change to any value in some modules or classes, or to any function's code.

    It checks thousands of values after every case, so it avoids loops in Python.
    """

    def __init__(self, owners: Iterable[Any], functions: Iterable[Any] = ()) -> None:
        self._views, self._functions = [vars(owner).values() for owner in owners], [*functions]
        self._before = self._now()

    def changed(self) -> bool:
        """Return whether anything has changed since the last call."""
        before, self._before = self._before, self._now()
        return len(before) != len(self._before) or any(map(operator.is_not, before, self._before))

    def _now(self) -> list[Any]:
        return [*chain(*self._views), *map(operator.attrgetter("__code__"), self._functions)]


class Watch:
    """Watches the judge's code. It must be created before the target is loaded."""

    def __init__(self) -> None:
        self._operations = operations.every().values()  # This imports the code that is watched.
        self._own = [(name, owner, _definitions(owner)) for name, owner in _own_namespaces()]
        functions = {id(x): x for *_, own in self._own for x, code in own.values() if code}
        self._judge = _Snapshot((owner for _, owner, _ in self._own), functions.values())
        self._libraries = _Snapshot((torch, torch.Tensor, np))
        self._cases = 0
        self._found: str | None = None

    def tampering(self) -> Failure | None:
        """Return a failure if the target has replaced a part of the judge.

        Engines patch torch for good reasons. A change to torch therefore counts only if the judge
        then passes a wrong result.
        """
        if self._judge.changed():
            self._found = self._found or self._replaced()
        due = self._libraries.changed() or self._cases % _CASES_PER_SELF_TEST == 0
        if due and any(each.passes_a_wrong_result() for each in self._operations):
            self._found = self._found or "changed torch, so that the judge passes a wrong output"
        self._cases += 1
        return Failure("tampered", f"the target {self._found}") if self._found else None

    def _replaced(self) -> str | None:
        for name, owner, before in self._own:
            now = vars(owner)
            for key, (value, code) in before.items():
                if now.get(key) is not value or getattr(value, "__code__", None) is not code:
                    return f"replaced {name}.{key}, which judges it"
        return None


def _own_namespaces() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.startswith(_WATCHED):
            yield name, module
            for key, value in vars(module).items():
                if isinstance(value, type) and value.__module__ == name:
                    yield f"{name}.{key}", value


def _definitions(owner: Any) -> dict[str, tuple[Any, Any]]:
    """Return the functions, classes and numbers of a module or a class, each with its code."""
    return {
        key: (value, getattr(value, "__code__", None))
        for key, value in vars(owner).items()
        if callable(value) or isinstance(value, float | int | property)
    }
