"""Named edge cases of sparse attention, packed rows, ranks, the indexer and the compressor."""

import itertools
from collections.abc import Iterator

from kvgate.core.sizes import allows

from .. import sizes
from ..capabilities import Capabilities
from ..hazards import HAZARDS
from .templates import Template, census, template

_OF_LISTS = [name for name, hazard in HAZARDS.items() if hazard.kind == "indices"]
_RAGGED = [(1, 300), (4, 4), (3, 70)]


def lists_of_keys(c: Capabilities) -> Iterator[Template]:
    for name in sorted({"token_sparse", "block_sparse"} & {*c.features}):
        layer: Template = {"feature": name, "kv_heads": 2, "gqa_ratio": 3}
        for hazard in _OF_LISTS:
            yield census(_RAGGED, hazard, **layer)
            yield template("accuracy", "peaked", _RAGGED, hazard, sinks=True, **layer)
            # A first tile of -1 alone leaves a running maximum with nothing in it.
            yield template("extremes", "low_scores", _RAGGED, hazard, **layer)
        # Slot 0 holds NaN, for a kernel that loads it in place of -1.
        yield template(
            "poison", "census", _RAGGED, "reserved_page", "nan_foreign", "nan_tail", **layer
        )
        usable = [hazard for hazard in _OF_LISTS[:2] if not c.waives(hazard)]
        served = (2048, 512, 128) if name == "token_sparse" else (16,)
        for k in (k for k in served if allows(c.topk_sizes, k)):
            only: Template = {"feature": name, "only": {"topk_sizes": [k]}}
            yield census([(1, 5000), (2, k + 1), (1, k - 1)], *usable, gqa_ratio=16, **only)
            yield template("accuracy", "peaked", [(1, 2 * k + 9)], gqa_ratio=128, **only)
        yield census([(2, 2**16 + 300)], feature=name)


def packed_rows(c: Capabilities) -> Iterator[Template]:
    for f in c.row_formats:
        for feature in ("packed_rows", "mla packed_rows"):
            layer: Template = {"feature": feature, "only": {"row_formats": [f]}, "kv_heads": 2}
            for dtype in ("bfloat16", "float16"):
                yield template(
                    "write", "rounding_edges", [(40, 43)], dtype=dtype, padding=1, **layer
                )
            yield template("write", "randn", [(3, 33), (1, 1)], "skipped_slots", **layer)
            yield template("accuracy", "peaked", [(1, 70), (2, 19)], gqa_ratio=4, **layer)
            yield template("poison", "census", [(1, 21), (1, 40)], "nan_tail", "nan_spare", **layer)


def ranks(c: Capabilities) -> Iterator[Template]:
    """The last rank gets its first key in the middle of a prefill, or not at all."""
    for count, interleave in ((2, 1), (4, 1), (4, 16), (3, 4)):
        for rank in sorted({0, 1, count - 1}):
            layer: Template = {"cp_ranks": count, "cp_rank": rank, "cp_interleave": interleave}
            yield census([(1, 1), (20, 20), (1, 70), (5, 16 * count + 2)], page_size=16, **layer)
            yield census([(1, 65 * count), (1, 600), (3, 16 * count + 2)], page_size=16, **layer)
    short = [(1, 1), (3, 3), (1, 40)]
    for count, base_2 in itertools.product((2, 4, 8, 3), (False, True)):
        merged: Template = {"merged_ranks": count, "base_2": base_2, "gqa_ratio": 3}
        for inputs in ("randn", "high_scores"):
            yield template("merge_ranks", inputs, [*short, (1, 0)], **merged)
        for hazard in ("nan_empty_side", "infinite_empty_lse"):
            yield template("merge_ranks", "low_scores", short, hazard, **merged)
        yield template("merge_ranks", "peaked", short, cp_ranks=count, **merged)


def indexer(c: Capabilities) -> Iterator[Template]:
    formats: list[Template] = [
        {"feature": "packed_rows", "only": {"row_formats": [f]}} for f in c.row_formats
    ]
    for layer in ({}, *formats):
        for seqs in ([(1, 700), (1, 9), (1, 0)], [(2, 129), (2, 64)], [(20, 70), (1, 1)]):
            yield template("indexer_logits", "randn", seqs, "nan_tail", gqa_ratio=64, **layer)
    for k, inputs in itertools.product(sizes.topk_sizes(c)[:3], ("randn", "needles", "census")):
        seqs = [(3, max(3, k + 1)), (1, 2 * k + 500), (1, 1)]
        yield template("indexer_topk", inputs, seqs, index_topk=k, gqa_ratio=16)
    yield template("indexer_topk", "randn", [(1, 2**16 + 70)], index_topk=sizes.topk_sizes(c)[-1])
    yield template("indexer_logits", "randn", [(1, 2**16 + 70)])
    for hazard in ("huge_pool", "far_strides"):
        yield template("indexer_logits", "randn", [(1, 70)], hazard)


def compressor(c: Capabilities) -> Iterator[Template]:
    """The first group has no group before it to overlap with."""
    for (ratio, overlap), size in itertools.product(((4, True), (128, False)), (512, 1024)):
        layer: Template = {"compress_ratio": ratio, "compress_overlap": overlap, "head_size": size}
        seqs = [(1, ratio), (9, 2 * ratio + 5), (1, ratio + 1), (1, 9 * ratio)]
        yield template("compress", "randn", seqs, "nan_tail", "nan_foreign", **layer)
        yield template("compress", "randn", [(1, 2 * ratio)], "huge_pool", **layer)


EDGES = (lists_of_keys, packed_rows, ranks, indexer, compressor)
