"""Is the output that was timed right?"""

import torch

from kvgate.adapters.oracle import attend
from kvgate.core.precision import Precision
from kvgate.properties.formats.scaled import exact_codes
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.inputs.given import problem_of
from kvgate.properties.ops.attention.judge.judge import judge
from kvgate.reference import rope
from kvgate.reference.cache import Cache


class AttentionCheck:
    def __init__(self, case: Case, batch: Batch) -> None:
        self._output, self._problem, self._truth = (
            batch.output,
            problem_of(batch, case),
            attend(batch)[0],
        )

    def problem(self, precision: Precision) -> str | None:
        """What is wrong with the batch's output as it is now."""
        result = judge(self._problem, self._output, precision)
        if result.failures:
            return result.failures[0].message
        return f"it could not be judged: {result.doubt}" if result.doubt else None

    def error(self) -> float:
        return float((self._output.double() - self._truth).norm() / self._truth.norm())


def write_problem(batch: Batch) -> str | None:
    """For caches that were all zeros before the write."""
    assert batch.key is not None and batch.value is not None
    for name, cache, rows, scale in (
        ("key", batch.key_cache, batch.key, batch.k_scale),
        ("value", batch.value_cache, batch.value, batch.v_scale),
    ):
        stored = Cache.of(cache, "key").stored(batch.slot_mapping)
        if not exact_codes(stored, rows, float(scale)).all():
            return f"the {name} cache does not hold the rows"
        if cache.view(torch.uint8).count_nonzero() != stored.view(torch.uint8).count_nonzero():
            return f"the {name} cache was written outside the slots"
    return None


def rope_problem(b: Batch, before: tuple[torch.Tensor, torch.Tensor]) -> str | None:
    """After one rotation of the query and the key that were `before`."""
    assert b.key is not None and b.positions is not None and b.cos_sin is not None
    for name, got, x in zip(("query", "key"), (b.query, b.key), before, strict=True):
        error = got - rope.rotate(x, b.positions, b.cos_sin, "neox")
        if not (error.norm(dim=-1) <= torch.finfo(x.dtype).eps * x.double().norm(dim=-1)).all():
            return f"the {name} is not rotated rightly"
    return write_problem(b)
