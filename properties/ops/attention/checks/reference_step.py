"""A case's step as the oracle leaves it, for the files that let others run it."""

from pathlib import Path

from ..backend import reference_write
from ..batch import Batch
from ..case import Case
from ..inputs import captured
from ..inputs.build import build
from ..memory.placed import PlacedBatch


def written_batch(case: Case) -> Batch:
    batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
    reference_write(batch, "nhd")
    return batch


def save_as_capture(case: Case, path: Path) -> None:
    captured.save_placed(path, written_batch(case), None)
