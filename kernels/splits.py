"""Allocate memory for the parts of split tiles, and launch the kernel that merges them."""

import torch

from kvgate.kernels import fp8
from kvgate.kernels.flash import Arguments, Spec
from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.merge import Partials, merge
from kvgate.kernels.schedule import Schedule


def partials_for(schedule: Schedule, spec: Spec, device: torch.device) -> Partials:
    count = max(1, schedule.partials * spec.kv_heads * spec.rows)
    return Partials(
        scratch((count, spec.value_channels), torch.float32, device),
        scratch((count, 2), torch.float32, device),
    )


def merge_parts(
    schedule: Schedule, partials: Partials, given: Arguments, spec: Spec, output: fp8.Format
) -> None:
    """Launch the merge, if a tile may be split or there is a plan to check."""
    merges, planned = schedule.merges, schedule.planned
    if len(merges):
        grid, tiles = (len(merges) + 1, spec.kv_heads, min(schedule.live_rows, 16)), merges
    elif planned is not None:
        grid, tiles = (1, 1, 1), None
    else:
        return
    seqs = 0 if planned is None else len(planned)
    options = {"launch_pdl": True} if spec.overlaps else {}
    arguments = tiles, given.mask.lengths, planned, seqs, partials, given.results, spec, output
    launch(merge, grid, *arguments, **options)
