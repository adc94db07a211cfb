"""Named edge cases, which always run. Each is a template that is fitted to what a backend declares.

Large cases stay cheap because everything else about them is as small as the backend allows.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from kvgate.core import vocabulary
from kvgate.core.sizes import allows
from kvgate.core.vocabulary import in_order
from kvgate.properties.search.drawing import Template

from ..capabilities import Capabilities
from ..features import RARE_FEATURES
from ..hazards import HAZARDS
from . import sparse_edges
from .drawing import USUAL_WINDOWS
from .templates import FP8_SCALES, census, template

_MIXED = [(1, 70), (5, 37), (20, 20), (1, 1), (18, 150)]

# These hazards apply only to a case that has these fields.
_NEEDED_BY: dict[str, Template] = {
    "far_tokens": {"padding": 0},
    "high_pages": {"kv_heads": 1},
    "far_table": {"seqs": [(1, 20), (1, 9), (1, 40)]},
}


def _quantized(c: Capabilities) -> list[Template]:
    return [{"kv_dtype": name} for name in c.values("kv_dtype") if name != "auto"]


def split_keys(c: Capabilities) -> Iterator[Template]:
    """Yield sequences that are just long enough for a kernel to split, beside shorter ones."""
    grouped: Template = {"kv_heads": 2, "gqa_ratio": 3}
    yield template("visibility", "keyed_census", [(1, 1100), (3, 600), (1, 9), (1, 0)], **grouped)
    yield template("accuracy", "peaked", [(1, 30), (50, 1100)], gqa_ratio=3)
    yield template("accuracy", "peaked", [(16, 1100)], gqa_ratio=4)  # Many rows are split.
    yield template("extremes", "high_scores", [(1, 3000)])
    yield template("needles", "needles", [(2, 1500)], window=700, **grouped)


def page_edges(c: Capabilities) -> Iterator[Template]:
    for page in c.values("page_size")[: None if isinstance(c.page_sizes, tuple) else 6]:
        layer: Template = {"page_size": page, "kv_heads": 2}
        across = [(3, page + 1), (1, 2 * page + 1)]
        yield census([(1, max(1, page - 1)), (1, page), (1, page + 1)], **layer)
        yield template("visibility", "keyed_census", across, **layer)
        yield template("write", "randn", [*across, (page + 2, page + 2)], **layer)


def every_head_shape(c: Capabilities) -> Iterator[Template]:
    for size in c.values("head_size"):  # The pages are small, so that a tile spans many of them.
        yield template("accuracy", "randn", [(1, 110), (9, 40)], head_size=size, kv_heads=2)
    for ratio in c.values("gqa_ratio"):
        yield template("accuracy", "randn", [(1, 20), (3, 7)], gqa_ratio=ratio, kv_heads=2)
    yield template("accuracy", "randn", [(1, 20)], kv_heads=9)
    # A tile of rows ends inside a token's group of heads, just where a tile of keys ends.
    yield census([(12, 68), (12, 71)], gqa_ratio=24)
    yield template("write", "randn", [(3, 20)], kv_heads=40, head_size=128)


def long_contexts(c: Capabilities) -> Iterator[Template]:
    yield census([(1, 2**16 + 18)])
    yield template("visibility", "keyed_census", [(2, 2**15 + 3)], page_size=544)
    yield census([(2, 2**16 + 5)], window=100)
    yield census([(1, 21000)], dtype="bfloat16", head_size=128, gqa_ratio=2)
    yield census([(2, 4200)], window=4096)
    yield census([(1, 9000), *[(1, 20)] * 7], page_size=1)
    yield template("accuracy", "randn", [(2, 2**15 + 70)], alibi=True)
    yield template("accuracy", "mean_v", [(1, 2**14 + 1)], dtype="bfloat16", gqa_ratio=4)
    yield template("accuracy", "peaked", [(1, 5000)], sinks=True, gqa_ratio=4)
    yield template("accuracy", "peaked", [(1, 3000), (1, 1100)], gqa_ratio=4, kv_heads=2)
    yield template("extremes", "large_values", [(1, 4100)], dtype="float16")
    for cache in _quantized(c)[:1]:
        yield template("accuracy", "mean_v", [(1, 2**14 + 1)], gqa_ratio=4, **cache, **FP8_SCALES)


def large_batches(c: Capabilities) -> Iterator[Template]:
    yield census([(1, 1 + seq % 19) for seq in range(520)])
    yield census([(1 + seq % 3, 3 + seq % 7) for seq in range(140)], "tight_table")
    for table in ({}, {"feature": "csr_table"}):  # There are just 128 sequences, and one is idle.
        yield census([(0, 3), *[(1, 1 + seq % 5) for seq in range(127)]], **table)
    yield census([(530, 530)])
    yield census([(1, 200), (140, 300), (1, 9), (70, 70)], gqa_ratio=3)
    yield census([(66, 2100)])
    yield template("write", "randn", [(2100, 2200), *[(1, 2)] * 300], "skipped_slots", padding=5)
    yield template("neighbours", "randn", [(1, 2100), *[(1, 700)] * 3])


def windows(c: Capabilities) -> Iterator[Template]:
    for window, causal in itertools.product((1, 2, 33), (True, False)):
        yield census([(3, 3), (1, 300), (70, 200)], window=window, causal=causal)
    for causal in (True, False):  # These windows hold whole tiles of keys and of queries.
        yield census([(150, 450), (3, 600)], window=257, causal=causal)
        yield census([(20, 290), (1, 300)], window=100, causal=causal, gqa_ratio=2)
    yield census([(12, 68)], window=33, gqa_ratio=24)  # A tile starts amid a token's heads.
    seqs = [(1, 18), (1, 300), (140, 240)]
    for hazard in ("nan_expired", "stale_ids", "null_page"):
        yield template("poison", "census", seqs, hazard, "nan_output", window=2)


def usual_windows(c: Capabilities) -> Iterator[Template]:
    """A kernel sizes its work by the longest sequence, whose window may span the fewest pages."""
    for window, page, beyond in itertools.product(USUAL_WINDOWS[:4], (16, 64), (0, 1)):
        longest = window + 2 * page + beyond
        seqs = [(1, longest), (1, longest - page + 1 - 2 * beyond)]
        yield template("serving_sizes", "census", seqs, window=window, page_size=page)
    # Every request that lives long enough fills the window, and then loses its first keys.
    for window, queries in itertools.product(USUAL_WINDOWS[:4], (1, 4)):
        seqs = [(queries, window + beyond) for beyond in (-1, 0, 1)]
        yield template("serving_sizes", "census", seqs, window=window, page_size=16)


def attention_types(c: Capabilities) -> Iterator[Template]:
    for name in vocabulary.UNCACHED:
        yield template("encoder", "census", [(5, 5), (1, 1), (140, 140)], attn_type=name, padding=2)
        yield template("encoder", "census", [(9, 9), (70, 70)], attn_type=name, window=3)
        yield template("encoder", "census", [(9, 9)], attn_type=name, window=1)
        # A large sink shows it if the kernel scales the sinks in their own 16 bits.
        loud: Template = {"sinks": True, "kv_heads": 5, "gqa_ratio": 8, "dtype": "bfloat16"}
        yield template("extremes", "loud_sinks", [(9, 9)], attn_type=name, **loud)
    yield template("encoder", "census", [(520, 520)], attn_type="encoder_only")
    for cached in (False, True):
        seqs = [(1, 1500), (9, 3), (2, 17), (1, 0)]
        cross: Template = {"attn_type": "encoder_decoder", "cached": cached}
        yield template("poison", "census", seqs, "nan_tail", **cross)


def idle_rows(c: Capabilities) -> Iterator[Template]:
    for sinks in (False, True):
        yield census([(1, 700), (1, 0), (0, 9), (1, 5), (1, 0)], sinks=sinks, padding=3)
        yield census([(0, 0), (20, 40), (1, 0)], "short_slot_mapping", sinks=sinks, padding=3)
    yield census([(1, 0)], "tight_table")


def each_hazard(c: Capabilities) -> Iterator[Template]:
    properties = {"nan": "poison", "addresses": "addressing", "strides": "immutability"}
    for name, hazard in HAZARDS.items():
        if hazard.kind == "indices" or name == "infinite_empty_lse":
            continue  # These hazards have edge cases of their own.
        property = "write" if name == "skipped_slots" else properties.get(hazard.kind, "visibility")
        for seqs, page in (([(1, 70), (1, 32)], 16), ([(2, 70), (20, 55)], 7)):
            shape: Template = {"kv_heads": 3, "page_size": page, "padding": 2}
            yield template(property, "keyed_census", seqs, name) | shape | _NEEDED_BY.get(name, {})
    yield census([(20, 33)], "tight_table")  # Only the last row can overrun the table.


def precision(c: Capabilities) -> Iterator[Template]:
    """Yield enough outputs to measure a small error of scale, or a bias in the rounding."""
    for dtype, inputs in itertools.product(c.values("dtype"), vocabulary.DENSE_INPUTS):
        for seqs in ([(32, 200)], [(1, 600), (1, 90), (1, 200)]):
            yield template("accuracy", inputs, seqs, dtype=dtype, head_size=128, gqa_ratio=8)
    for cache in _quantized(c):
        yield template("accuracy", "peaked", [(32, 90)], head_size=128, **cache, **FP8_SCALES)
        for scales in ({}, FP8_SCALES):
            yield template("write", "rounding_edges", [(200, 200)], **cache, **scales)


def extreme_values(c: Capabilities) -> Iterator[Template]:
    widest: Template = {"head_size": 256, "scale": 1.0}
    layers: dict[str, Template] = {"highest_scores": widest, "lowest_scores": widest}
    layers |= {"near_cap": {"softcap": 30.0}, "loud_sinks": {"sinks": True, "kv_heads": 5}}
    for inputs, seqs in itertools.product(vocabulary.EXTREME_INPUTS, ([(1, 600)], _MIXED)):
        yield template("extremes", inputs, seqs, **layers.get(inputs, {}))
    yield template("extremes", "highest_scores", _MIXED, softcap=30.0)
    yield template("extremes", "lowest_scores", _MIXED, softcap=30.0)
    yield template("extremes", "small_values", _MIXED, dtype="bfloat16")
    # Light weights underflow in whichever narrow format a kernel rounds them to.
    for format in (*_quantized(c), {"feature": "fp8_query"}, {"feature": "per_token_head_scales"}):
        for seqs in ([(1, 2100)], [(12, 1500)]):
            yield template("extremes", "heavy_key", seqs, **format)
    # A kernel may mask with a finite number, and a window masks some rows' whole first tile.
    yield template("extremes", "lowest_scores", [(1, 40), (3, 70)], window=2, **widest)
    yield template("extremes", "low_scores", [(20, 80), (20, 135)], window=2)


def layouts_and_tables(c: Capabilities) -> Iterator[Template]:
    """Yield tiles that cross from one page to the next, in every form that the cache can take."""
    layouts = in_order(vocabulary.LAYOUTS, {c.layout, *c.other_layouts})
    for layout, csr, page in itertools.product(layouts, (False, True), (1, 16, 544, 1024)):
        if (layout != c.layout or csr) and allows(c.page_sizes, page):
            form: Template = {"layout": None if layout == c.layout else layout, "csr": csr}
            form |= {"page_size": page, "kv_heads": 2, "head_size": 32, "exactly": True}
            yield template("visibility", "keyed_census", [(3, page + 2), (1, page + 70)], **form)


def arbitrary_masks(c: Capabilities) -> Iterator[Template]:
    """Yield each pattern over several tiles of queries and of keys, with and without context."""
    for pattern in vocabulary.MASK_PATTERNS:
        for seqs in ([(270, 270)], [(140, 400), (1, 300), (3, 3)]):
            yield census(seqs, mask_pattern=pattern, causal=False)


def each_rare_feature(c: Capabilities) -> Iterator[Template]:
    """Yield each feature alone: on narrow and wide tiles, split keys, poison, and a write."""
    for name in in_order(RARE_FEATURES, c.features):
        layer: Template = {"feature": name, "gqa_ratio": 3}
        yield template("visibility", "keyed_census", [(1, 1100), (3, 70), (1, 0), (1, 9)], **layer)
        yield template("accuracy", "peaked", [(1, 30), (5, 37)], kv_heads=2, **layer)
        yield template("poison", "census", [(75, 150), (1, 40)], "nan_tail", **layer)
        yield template("write", "rounding_edges", [(20, 23)], kv_heads=3, padding=1, **layer)
    for chunk, lookback, window in ((16, 3, 2), (48, 2, 33), (100, 1, None)):
        yield census([(70, 300), (2, 130)], "nan_expired", chunk=chunk)
        yield census([(40, 100), (9, 9)], prefix_ranges=True, window=window)
        clamped: Template = {"prefix_ranges": True, "clamped_ranges": True}
        yield census([(90, 200), (9, 9)], window=window or 100, **clamped)
        mixed = [(70, 200), (70, 200), (3, 600), (3, 600)]
        yield census(mixed, causal=False, causal_flags=True, window=window)
        yield census([(70, 300), (2, 130)], "nan_expired", chunk=chunk, chunk_lookback=lookback)
    # The first speculative token is a tile's last key.
    yield census([(9, 72), (9, 40)], tree=True)
    # A latent query is zero but for its rotary part.
    fp8_latent: Template = {"feature": "mla", "kv_dtype": "float8_e4m3fn"}
    yield template("needles", "needles", [(1, 40)], dtype="bfloat16", **fp8_latent)
    yield template("accuracy", "randn", [(1, 300), (2, 20)], feature="mla", gqa_ratio=128)
    yield template("accuracy", "randn", [(1, 70)], k_scale=0.3, **fp8_latent)


def life_cycles(c: Capabilities) -> Iterator[Template]:
    def served(*lines: str, **layer: Any) -> Template:
        return template("life_cycle", "keyed_census", [(1, 1)], script=lines, page_size=16) | layer

    both = "step 0:1 1:1"
    yield served("admit 0 14", "admit 1 30", both, both, both, "free 0", "admit 0 35", both)
    yield served("admit 0 20", "step 0:1", "fork 0 1 19", both, "rollback 0 3", both)
    yield served("admit 0 0", "step 0:15", "step 0:4", "rollback 0 3", "step 0:4")
    yield served("admit 0 50", "evict 0", "admit 1 20", both, both, window=5)
    yield served("admit 0 20", "step 0:1", "admit 1 5", both, both, attn_type="encoder_decoder")


def full_gpu(c: Capabilities) -> Iterator[Template]:
    """Yield cases for a GPU only: they have more wide tiles than it has SMs, on fast paths."""
    ragged = [(40 + 7 * n, 40 + 7 * n + 61 * (n % 5)) for n in range(14)]
    fp8: Template = {"kv_dtype": "float8_e4m3fn", **FP8_SCALES}
    heads: Template = {"kv_heads": 4, "gqa_ratio": 3}
    poisoned = "nan_tail", "nan_spare"
    caches: list[Template] = [{}, fp8, {"feature": "fp8_query"}]
    caches += [{"page_size": 7}, {"page_size": 544}]
    for size, cache in itertools.product((64, 128, 256), caches):
        layer: Template = {"head_size": size, "page_size": 16, "dtype": "bfloat16"} | heads | cache
        yield template("poison", "keyed_census", [*ragged, (50, 0)], *poisoned, **layer)
        yield template("accuracy", "peaked", [(200, 1300), (30, 30)], **layer)
    # Long and short decodes lie among prefills whose last tiles have 64 and 65 rows.
    mixed = [(1, 5000), *[(1, 90 * n) for n in range(30)], *ragged[:5], (64, 400), (107, 2100)]
    for size, page in itertools.product((64, 128, 160, 256), (16, 7)):
        layer = {"head_size": size, "page_size": page, "dtype": "bfloat16"} | heads
        yield template("poison", "keyed_census", mixed, *poisoned, **layer)
        yield template("accuracy", "peaked", [(200, 1300), (1, 3000), (2, 30)], **layer)
    for causal, page in itertools.product((True, False), (16, 7)):
        layer = {"head_size": 96, "page_size": page, "window": 300, "causal": causal}
        seqs = [(400, 900), (70, 75)]
        yield template("poison", "census", seqs, "nan_expired", "nan_tail", **layer)
    # With so many decodes no keys are split. The windows start in the first tiles.
    for cache in ({}, fp8):
        layer = {"head_size": 128, "page_size": 16} | heads | cache
        yield census([(1, 127 + seq % 70) for seq in range(210)], window=128, **layer)
    encoder: Template = {"attn_type": "encoder_only", "head_size": 64, "kv_heads": 8, "padding": 3}
    yield template("encoder", "census", [(n, n) for _, n in ragged], "nan_padding", **encoder)
    for name in ("huge_pool", "far_strides"):
        yield template("addressing", "census", [(90, 150)], name, head_size=64)


EDGES = (
    split_keys,
    page_edges,
    every_head_shape,
    windows,
    usual_windows,
    attention_types,
    idle_rows,
    each_hazard,
    precision,
    extreme_values,
    large_batches,
    long_contexts,
    layouts_and_tables,
    arbitrary_masks,
    each_rare_feature,
    life_cycles,
    *sparse_edges.EDGES,
)
