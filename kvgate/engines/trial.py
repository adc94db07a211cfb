"""A small step that a target runs while it loads, to learn what a backend does not declare."""

from kvgate.properties.inputs.build import build
from kvgate.properties.memory.placed import PlacedBatch
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.capabilities import Capabilities
from kvgate.properties.spec.case import Case


def trial_batch(case: Case, capabilities: Capabilities, device: str) -> Batch:
    placed = PlacedBatch(capabilities.as_placed(case), build(case), "nhd", device)
    for buffer in placed.buffers:
        buffer.push()
    return placed.batch
