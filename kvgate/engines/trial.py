"""A small step that a target runs while it loads, to learn what a backend does not declare."""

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
