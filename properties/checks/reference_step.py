"""A case's step as the oracle leaves it, for the files that let others run it."""

from pathlib import Path

from kvgate.properties.inputs import captured
from kvgate.properties.inputs.build import build
from kvgate.properties.memory.placed import PlacedBatch
from kvgate.properties.spec.backend import reference_write
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.case import Case


def written_batch(case: Case) -> Batch:
    batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
    reference_write(batch, "nhd")
    return batch


def save_as_capture(case: Case, path: Path) -> None:
    captured.save_placed(path, written_batch(case), None)
