"""A small step that a target runs while it loads, to learn what a backend does not declare."""

from collections.abc import Callable

from kvgate.core.errors import CannotRun
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch


def trial_batch(case: Case, capabilities: Capabilities, device: str) -> Batch:
    placed = PlacedBatch(capabilities.as_placed(case), build(case), "nhd", device)
    for buffer in placed.buffers:
        buffer.push()
    return placed.batch


def error_of(forward: Callable[[Batch], object], batch: Batch) -> Exception | None:
    """Return what a step raises. If that is not a refusal, the gate will meet it and report it."""
    try:
        forward(batch)
    except CannotRun:
        raise
    except Exception as error:
        return error
    return None
