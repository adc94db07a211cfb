"""Faults planted in the source of kvgate's own Triton kernels."""

from tests.faults.edited import Edited, replaced
from tests.faults.in_memory import OVERFLOW
from tests.faults.registry import fault


def plant(name, kind, causes, file, *pairs):
    members = {"__module__": __name__, "sources": lambda self: replaced(file, *pairs)}
    globals()[name] = fault(kind, *causes)(type(name, (Edited,), members))


plant(
    "TritonPageIdNotWidened",
    "index-overflow",
    OVERFLOW,
    "tiles.py",
    ("page.to(tl.uint32).to(tl.int64) * cache.page", "(page * cache.page).to(tl.int64)"),
)
plant(
    "TritonWriteOffsetNarrowed",
    "index-overflow",
    OVERFLOW,
    "addressing.py",
    ("page.to(tl.int64) * pages.page", "page.to(tl.int32) * pages.page"),
)
plant(
    "TritonLoadsWholeTiles",
    "unused-slot-leak",
    ("nan_tail", "nan_expired", "nan_padding", "nan_foreign", "out-of-bounds"),
    "tiles.py",
    ("tl.load(pointers, mask=present[:, None], other=0.0)", "tl.load(pointers)"),
)
plant(
    "TritonPrefetchLeavesTheTable",
    "block-table",
    ("tight_table", "out-of-bounds"),
    "tiles.py",
    ("tl.minimum(_runs(start, SPEC), key_end - 1)", "_runs(start, SPEC)"),
)
plant(
    "TritonWindowFromTheTilesFirstRow",
    "window",
    ("masked-key",),
    "items.py",
    ("tl.maximum(key_start, seen_from)", "tl.maximum(key_start, lowest)"),
)
plant(
    "TritonDiagonalTileUnmasked",
    "mask",
    ("masked-key", "causal-off-by-one"),
    "items.py",
    ("seen_to + 1", "seen_to + 2"),
)
plant(
    "TritonTopLeftMask",
    "mask",
    ("top-left-causal",),
    "items.py",
    ("keys - queries", "keys * 0"),
)
plant(
    "TritonTileCrossesPageEdge",
    "page-geometry",
    ("wrong-slot", "dropped-key", "shuffled_pages"),
    "attention.py",
    ("math.gcd(keys.page_size, schedule", "min(keys.page_size, schedule"),
)
plant(
    "TritonHeadPaddingStored",
    "head-geometry",
    ("race", "out-of-bounds"),
    "merge.py",
    ("live[:, None] & (channel < SPEC.value_size)", "live[:, None]"),
)
plant(
    "TritonKeyScaleDropped",
    "fp8-scale",
    ("kv-scale-ignored",),
    "flash.py",
    (
        "scaled(factor * scoring.scale, scoring.k_scale, kv_head)",
        "factor * scoring.scale",
    ),
)
plant(
    "TritonFnuzNegativeZero",
    "fp8-encoding",
    ("fp8-underflow",),
    "fp8.py",
    ("sign = tl.where(code == 0, 0, sign)", "pass"),
)
plant(
    "TritonWritesSlotMinusOne",
    "padding-slot",
    ("negative-slot", "out-of-bounds"),
    "cache_write.py",
    ("k, slot, head, slot >= 0", "k, slot, head, exists"),
)
plant(
    "TritonEmptyRowDividesByZero",
    "empty-row",
    ("empty-row",),
    "merge.py",
    ("tl.where(total == 0, 1.0, total)", "total"),
)
plant(
    "TritonLseLeftInBaseTwo",
    "lse",
    ("lse-base-2",),
    "merge.py",
    ("(peak + tl.log2(total)) / LOG2E", "peak + tl.log2(total)"),
)
plant(
    "TritonFiniteMinusInfinity",
    "extreme-logits",
    ("lowest_scores",),
    "masks.py",
    ('tl.where(visible, logits, float("-inf"))', "tl.where(visible, logits, -1e6)"),
)
# Each program clears one row too many. Run in order, the next program puts that row right.
plant(
    "TritonClearsTheNextHeadsOutput",
    "nondeterminism",
    ("race",),
    "flash.py",
    (
        "    if partial < 0:\n",
        "    ahead = tl.minimum(head + 1, SPEC.kv_heads * SPEC.ratio - 1)\n"
        "    tl.store(row_at(results.output, token, ahead), 0.0, live & (partial < 0))\n"
        "    if partial < 0:\n",
    ),
)
