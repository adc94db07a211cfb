"""Run a step again while another stream competes for the GPU.

The kernel's programs then start at other times and wait longer for memory, which exposes races.
"""

from functools import cache

import torch
from torch import Tensor

from kvgate.core.verdict import Failure
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference.cache import bits

from .step import Step

_RUNS = 2
_LAUNCHES, _ELEMENTS = 100, 2**26  # about 10 ms of work, mostly on memory


def judge_while_busy(step: Step) -> Judgement:
    """Rerun a step that has passed. An output with the same bits is not judged a second time."""
    first, result = step.output, Judgement()
    step.beside = lambda: _keep_busy(step.tested.device)
    for _ in range(_RUNS):
        same = torch.equal(bits(step.run().output), bits(first))
        if step.failures or not same:
            result = step.judge()
        if not (same or result.failures) and "repeat" in step.capabilities.bitwise:
            result.failures = [Failure("bits-changed", "the output differs from the first run's")]
        if result.failures:
            break
    return result.saying("on a busy GPU")


@cache
def _stream_and_memory(device: str) -> tuple[torch.cuda.Stream, Tensor]:
    return torch.cuda.Stream(device), torch.zeros(_ELEMENTS, device=device)


def _keep_busy(device: str) -> None:
    stream, memory = _stream_and_memory(device)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(_LAUNCHES):
            memory.cos_()
