"""What a check has learned about a result, and the one rule for when that proves it right.

Finding no fault is not enough. A check must also show, for each sequence, that a plainly wrong
answer would not have passed: zeros, an untouched cache, or the first k keys.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from kvgate.core.verdict import Error, Failure
from kvgate.properties.judge.suspects import Suspect

ZEROS = "an output of all zeros"
UNTOUCHED = "leaving the cache untouched"


class Doubt(NamedTuple):
    """Why a result that was not found wrong was not shown to be right either."""

    reason: str  # It holds no numbers, so that a run can count the cases that share it.
    where: str = ""  # such as "sequence 3"

    def __str__(self) -> str:
        return f"{self.reason} ({self.where})" if self.where else self.reason


@dataclass
class Judgement:
    """A new judgement has shown nothing. Only `evidence` makes one that has."""

    failures: list[Failure] = field(default_factory=list)
    margins: dict[str, float] = field(default_factory=dict)  # each test's error over its limit
    doubts: list[Doubt] = field(default_factory=list)
    ruled_out: dict[str, bool] = field(default_factory=dict)  # each plainly wrong answer tried
    error: Error | None = None
    events: set[str] = field(default_factory=set)  # as in a `Verdict`
    difference: Tensor | None = None  # between a relation's runs, over its limit: [tokens, heads]
    # This returns the known mistakes that reproduce a wrong result. It runs the oracle again.
    reproducing: Callable[[], list[Suspect[Any]]] = list

    @property
    def doubt(self) -> Doubt | None:
        """The first reason why the absence of failures proves nothing, or None if it is a proof."""
        if self.doubts:
            return self.doubts[0]
        for name, margin in self.margins.items():
            if math.isnan(margin):
                return Doubt(f"the {name} test could not be computed")
        for wrong_answer, ruled_out in self.ruled_out.items():
            if not ruled_out:
                return Doubt(f"{wrong_answer} would have passed")
        return None if self.ruled_out else Doubt("nothing was compared with the oracle")

    @property
    def conclusive(self) -> bool:
        return self.doubt is None

    def include(self, other: "Judgement") -> None:
        if not self.failures:
            self.reproducing = other.reproducing
        self.failures += other.failures
        self.doubts += other.doubts
        for wrong_answer, ruled_out in other.ruled_out.items():
            self.ruled_out[wrong_answer] = ruled_out or self.ruled_out.get(wrong_answer, False)
        for name, margin in other.margins.items():
            self.measure(name, margin)

    def measure(self, name: str, margin: float) -> None:
        """Keep a test's worst margin. NaN is worse than any number."""
        if math.isnan(margin) or margin >= self.margins.get(name, 0):
            self.margins[name] = margin

    def saying(self, run: str) -> "Judgement":
        """Return this judgement, with each failure's message led by the run that it came in."""
        self.failures = [replace(x, message=f"{run}, {x.message}") for x in self.failures]
        return self


def evidence(wrong_answer: str, fails: Tensor, is_right: Tensor, rows: list[int]) -> Judgement:
    """Return the judgement that says whether a plainly wrong answer was ruled out.

    `fails` marks the rows on which that answer would not have passed, and `is_right` those whose
    exact answer it happens to be. `rows` counts the rows of each sequence. The answer must fail
    somewhere in every sequence that it does not get exactly right, and in at least one sequence.
    """
    fails, is_right = fails.cpu(), is_right.cpu()
    result = Judgement(ruled_out={wrong_answer: bool(fails.any())})
    for seq, (failing, right) in enumerate(
        zip(fails.split(rows), is_right.split(rows), strict=True)
    ):
        if not failing.any() and not right.all():
            result.doubts.append(Doubt(f"{wrong_answer} would have passed", f"sequence {seq}"))
    return result
