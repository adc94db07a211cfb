"""What the oracle says that a call must give, and the comparison of that with what it gave."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from kvgate.core.verdict import Evidence, Failure, contrasted
from kvgate.properties.judge.compare import Errors, excess, index_of_largest
from kvgate.properties.judge.judgement import UNTOUCHED, ZEROS, Doubt, Judgement, evidence
from kvgate.reference.cache import bits

Index = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Expected:
    """The right values of a result, or of some rows of an argument that is changed in place."""

    name: str  # of the result, or of the argument
    value: Tensor
    # How far rounding can move each element. Infinity leaves an element free to hold anything, and
    # 0 demands equality, which is bit for bit if `value` has the kernel's own dtype.
    limit: Tensor | float = 0.0
    rows: Tensor | None = None  # which rows of the tensor `value` holds; by default, the first ones
    seqs: Sequence[int] | None = None  # how many of those rows belong to each sequence in turn
    code: str = ""  # of a failure; by default it is wrong-output, or wrong-write for an argument
    place: Callable[[Index], str] | None = None  # This names an element of `value` in a message.

    @property
    def index(self) -> tuple[Tensor | slice, ...]:
        """The part of the whole tensor that `value` stands for."""
        first, *others = map(slice, self.value.shape)
        return first if self.rows is None else self.rows.long(), *others

    def judge(self, got: Tensor, before: Tensor | None = None) -> Judgement:
        """Compare that part of the kernel's tensor. `before` is what an argument held there."""
        if not self.value.numel():
            return Judgement()
        ratio = self._excess(got)
        result = self._evidence(before)
        if torch.as_tensor(self.limit).isinf().all():
            result.doubts.append(Doubt(f"{self.name} could have held anything"))
        result.measure(self.name, float(ratio.max()))
        if ratio.max() > 1:
            result.failures.append(self._failure(got, ratio, in_place=before is not None))
        return result

    def _excess(self, got: Tensor) -> Tensor:
        limit = torch.as_tensor(self.limit)
        ratio = excess(got.double(), self.value.double(), limit)
        if got.dtype == self.value.dtype:
            differs = torch.where(limit == 0, torch.inf, ratio)
            ratio = torch.where(bits(got) == bits(self.value), 0, differs)
        return ratio.masked_fill(limit == torch.inf, 0)

    def _evidence(self, before: Tensor | None) -> Judgement:
        """Return whether the laziest wrong answer would have failed: zeros, or no change at all."""
        lazy = torch.zeros(self.value.shape, dtype=torch.float64) if before is None else before
        ratio = self._excess(lazy).reshape(len(lazy), -1)
        fails, is_right = (ratio > 1).any(1), (ratio == 0).all(1)
        if before is None and is_right.all() and not torch.as_tensor(self.limit).any():
            fails = is_right  # Where every answer is exactly zero, any other is plainly wrong.
        rows = list(self.seqs or [len(lazy)])
        return evidence(ZEROS if before is None else UNTOUCHED, fails, is_right, rows)

    def _failure(self, got: Tensor, ratio: Tensor, in_place: bool) -> Failure:
        got, wanted, at = got.double(), self.value.double(), index_of_largest(ratio)
        limit = torch.as_tensor(self.limit).expand_as(wanted)
        within = f" ± {float(limit[at]):.2g}" if limit[at] else ""
        message = f"{(self.place or self._place)(at)} is {contrasted(got[at], wanted[at])}{within}"
        code = "wrong-output" if got[at].isfinite() else "non-finite-output"
        error = (got - wanted).where(ratio > 1, 0)
        errors = Errors.past(limit, error, limit + 2.0**-7 * got.abs(), ~error.isfinite())
        code = self.code or ("wrong-write" if in_place else code)
        return Failure(code, message, evidence=Evidence(errors.fingerprint()))

    def _place(self, at: Index) -> str:
        row = at[0] if self.rows is None else int(self.rows[at[0]])
        element = f"{self.name}{[row, *at[1:]]}"
        if self.seqs is None:
            return element
        seq, within = self.sequence_of(at[0])
        token = f", token {within}" if self.rows is None else ""
        return f"sequence {seq}{token}: {element}"

    def sequence_of(self, row: int) -> tuple[int, int]:
        """Return the sequence that a row of `value` belongs to, and its place within that."""
        starts = [0, *accumulate(self.seqs or ())]
        seq = bisect_right(starts, row) - 1
        return seq, row - starts[seq]
