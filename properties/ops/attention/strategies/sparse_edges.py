"""Named edge cases of sparse attention, packed rows and context parallelism."""

from collections.abc import Iterator

from kvgate.core.sizes import allows
from kvgate.properties.search.drawing import Template

from ..capabilities import Capabilities
from ..hazards import HAZARDS
from .templates import census, template

_LIST_HAZARDS = [name for name, hazard in HAZARDS.items() if hazard.kind == "indices"]
_RAGGED = [(1, 300), (4, 4), (3, 70)]


def lists_of_keys(c: Capabilities) -> Iterator[Template]:
    for name in sorted({"token_sparse", "block_sparse"} & {*c.features}):
        layer: Template = {"feature": name, "kv_heads": 2, "gqa_ratio": 3}
        for hazard in _LIST_HAZARDS:
            yield census(_RAGGED, hazard, **layer)
            yield template("accuracy", "peaked", _RAGGED, hazard, sinks=True, **layer)
            # If the first tile holds only -1, the running maximum starts with no score.
            yield template("extremes", "low_scores", _RAGGED, hazard, **layer)
        # Slot 0 holds NaN, which catches a kernel that loads it in place of -1.
        poisoned = "reserved_page", "nan_foreign", "nan_tail"
        yield template("poison", "census", _RAGGED, *poisoned, **layer)
        usable = [hazard for hazard in _LIST_HAZARDS[:2] if not c.waives(hazard)]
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
                padded = layer | {"dtype": dtype, "padding": 1}
                yield template("write", "rounding_edges", [(40, 43)], **padded)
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


EDGES = (lists_of_keys, packed_rows, ranks)
