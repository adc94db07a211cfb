"""Find the order of the elements inside a page, where vLLM leaves that order to the backend.

ROCM_ATTN and ROCM_SEGMENTED_ATTN ask for caches of the same shape, and fill them in different
orders. So the backend writes a few tokens, and kvgate looks at where they went.
"""

import torch

from kvgate.core.errors import CannotRun
from kvgate.properties.ops.attention.batch import Batch
from kvgate.reference import layouts
from kvgate.reference.cache import Cache, bits


def written_by(batch: Batch) -> str:
    """Return the layout in which the batch's caches hold the most of its keys and values.

    A faulty write still gets the nearest layout, so that the gate can report the fault.
    """
    found = {name: _share_in_place(batch, name) for name in layouts.AXES}
    best = max(found, key=found.__getitem__)
    if found[best] < 0.5 and _holds_every_number(batch):
        raise CannotRun(
            "the backend stores K and V in an order that kvgate does not know, or in the wrong "
            f"slots; the known orders are {', '.join(layouts.AXES)}"
        )
    return best


def _share_in_place(batch: Batch, layout: str) -> float:
    shares = []
    for part in layouts.PARTS:
        pages, rows = getattr(batch, f"{part}_cache"), getattr(batch, part)
        arranged = pages.reshape(layouts.shape(layout, part, pages.dtype, *pages.shape))
        stored = Cache.of(arranged, part, 1.0, layout).stored(batch.slot_mapping)
        shares.append(float((stored == rows).float().mean()))
    return sum(shares) / len(shares)


def _holds_every_number(batch: Batch) -> bool:
    """Return whether each of the step's keys and values is somewhere in the step's pages."""
    pages = (batch.slot_mapping // batch.page_size).unique()
    for part in layouts.PARTS:
        held, rows = getattr(batch, f"{part}_cache")[pages], getattr(batch, part)
        if not torch.isin(bits(rows).int(), bits(held).int()).all():
            return False
    return True
