"""`copy_pages`, which an engine calls before it writes to a page that sequences share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import require_integers
from kvgate.kernels.placement import require_one_device

_ELEMENTS = 4096  # one program moves this many
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def copy_pages(pairs: Tensor, *caches: Tensor) -> None:
    """Copy page pairs[i, 0] to page pairs[i, 1] in each of `caches`, whatever their layout.

    pairs: a dense integer [n, 2]. The destinations must be distinct, and none may be a source.
    caches: tensors whose first dimension is pages, such as keys, values and per-token scales.
    """
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not pairs.is_contiguous():
        raise ValueError(f"pairs must be a dense [n, 2], not {list(pairs.shape)}")
    require_integers("pairs", pairs)
    require_one_device({"pairs": pairs} | {f"cache {n}": x for n, x in enumerate(caches)})
    for cache in caches:
        elements = cache.shape[1:].numel()
        block = min(_ELEMENTS, triton.next_power_of_2(elements))
        _copy[len(pairs), triton.cdiv(elements, block)](
            pairs,
            cache.view(_WORDS[cache.element_size()]),
            cache.stride(),
            tuple(map(tl.constexpr, cache.shape[1:])),
            elements,
            block,
        )


@triton.jit
def _copy(pairs, cache, strides, shape, ELEMENTS: tl.constexpr, BLOCK: tl.constexpr):
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rest, within = element, tl.full([BLOCK], 0, tl.int64)
    # Turn each element's flat index into an offset within the page, from the last axis up.
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        within += (rest % shape[axis]).to(tl.int64) * strides[axis + 1]
        rest //= shape[axis]
    pair = pairs + tl.program_id(0) * 2
    source, target = tl.load(pair).to(tl.int64), tl.load(pair + 1).to(tl.int64)
    words = tl.load(cache + source * strides[0] + within, mask=element < ELEMENTS)
    tl.store(cache + target * strides[0] + within, words, mask=element < ELEMENTS)
