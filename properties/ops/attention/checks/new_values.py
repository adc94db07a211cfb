"""Check that a kernel reads new numbers in the same buffers, in the order of the caller's stream.

A kernel fails if it remembers outputs by shape, by address or by only some of its inputs. On a GPU
it also fails if it works on another stream without synchronising before and after.
"""

import time
from typing import Any

import torch

from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference.cache import bits

from ..case import Case
from .step import Step

_CYCLES_PER_SECOND = 2e9
_SHORTEST_DELAY, _LONGEST_DELAY = 0.005, 0.1  # seconds


def reads_new_values(tested: BackendUnderTest, case: Case) -> Judgement:
    # The earlier call differs in one input alone, which holds zeros.
    step, name = Step(tested, case), case.stale_input
    step.placed.remember()
    for tensor in step.placed.tensors.keys() & {name, f"{name}_cache"}:
        bits(step.placed.tensors[tensor]).zero_()
    start = time.monotonic()
    step.call(step.update_and_forward)
    seconds = time.monotonic() - start
    step.placed.undo_changes()

    if tested.device == "cpu":
        step.run()
    else:
        step.run_fused(lambda: _behind_other_work(step, 2 * seconds))
    return step.judge().saying(f"after a call with other numbers in {name}")


def _behind_other_work(step: Step, seconds: float) -> Any:
    """Run the step on a delayed stream, where the real query arrives only after the delay."""
    query = bits(step.placed.batch.query)
    saved = query.clone()
    query.zero_()
    delay = min(max(seconds, _SHORTEST_DELAY), _LONGEST_DELAY)
    torch.cuda._sleep(int(delay * _CYCLES_PER_SECOND))
    query.copy_(saved)
    return step.update_and_forward()
