"""The host's side of split tiles: memory for their parts, and the launch that merges them."""

import torch

from kvgate.kernels import fp8
from kvgate.kernels.flash import Spec
from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.merge import Partials, Results, merge
from kvgate.kernels.schedule import Schedule


def partials_for(schedule: Schedule, spec: Spec, device: torch.device) -> Partials:
    count = max(1, schedule.partials * spec.kv_heads * spec.rows)
    return Partials(
        scratch((count, spec.value_channels), torch.float32, device),
        scratch((count, 2), torch.float32, device),
    )


def merge_parts(
    schedule: Schedule, partials: Partials, results: Results, spec: Spec, output: fp8.Format
) -> None:
    if len(schedule.merges):
        grid = len(schedule.merges), spec.kv_heads, min(schedule.live_rows, 16)
        options = {"launch_pdl": True} if spec.overlaps else {}
        launch(merge, grid, schedule.merges, partials, results, spec, output, **options)
