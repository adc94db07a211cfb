"""Judge what a timed kernel gave, with the gate's own judges."""

import copy

import torch

from kvgate.adapters.oracle import attend
from kvgate.core.precision import Precision
from kvgate.properties import operations
from kvgate.properties.captures import GivenCall
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.inputs.given import problem_of
from kvgate.properties.ops.attention.judge.judge import judge


class AttentionCheck:
    def __init__(self, case: Case, batch: Batch) -> None:
        self._output, self._problem = batch.output, problem_of(batch, case)
        self._truth = attend(batch)[0]

    def problem(self, precision: Precision) -> str | None:
        """Return what is wrong with the batch's output as it is now, or None."""
        result = judge(self._problem, self._output, precision)
        if result.failures:
            return result.failures[0].message
        return f"it could not be judged: {result.doubt}" if result.doubt else None

    def error(self) -> float:
        return float((self._output.double() - self._truth).norm() / self._truth.norm())


def write_problem(name: str, backend: Backend, batch: Batch) -> str | None:
    """Call one of the two writes on zeroed caches, and return what the gate finds wrong."""
    operation = operations.named(name)
    for cache in (batch.key_cache, batch.value_cache):
        cache.view(torch.uint8).zero_()
    before = copy.deepcopy(batch)
    getattr(backend, operation.method)(batch)
    after = {field: getattr(batch, field) for field in operation.changed_in(batch)}
    failures = GivenCall.of(name, vars(before), after, Precision()).judge().failures
    return failures[0].message if failures else None
