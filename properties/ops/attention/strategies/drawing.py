"""Draw a layer of attention, which is what a kernel is compiled for."""

from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.core.vocabulary import in_order
from kvgate.properties.search.steps import declared, simplest_layers, usual_or_any, varied

from ..capabilities import Capabilities
from ..case import Case
from ..features import CASE_FEATURES, RARE_FEATURES
from .features import with_feature, with_features

USUAL_WINDOWS = (128, 256, 512, 1024, 4096)
_USUAL = {
    "dtype": ("bfloat16", "bfloat16", "float16"),
    "page_size": (16, 16, 32, 64, 128, 256, 544, 1),
    "head_size": (128, 128, 64, 256, 96),
    "gqa_ratio": (4, 1, 8, 2, 6, 7, 16),
    "kv_heads": (8, 8, 1, 2, 4),
}
_EVERY = {"page_size": range(1, 1101), "head_size": range(8, 257, 8), "gqa_ratio": range(1, 65)}
_FP8_SCALES = (1.0, 0.5, 0.037, 2.0, 0.3, 0.0625, 1.7, 0.0213)
_INT8_SCALES = (0.037, 0.125, 0.0625, 0.0213)  # Coarser ones would round the probes to zero.


def each_simplest_layer(c: Capabilities) -> Iterator[Case]:
    """Yield the simplest declared layer of each attention type, layout and cache dtype."""
    layouts = [None, *in_order(vocabulary.LAYOUTS, {*c.other_layouts} - {c.layout})]
    kv_dtypes = in_order(vocabulary.KV_DTYPES, {*c.kv_dtypes, "auto"})
    ratio = c.values("gqa_ratio")[0]
    for attn_type, layout, kv_dtype in product(c.values("attn_type"), layouts, kv_dtypes):
        kind = Case(attn_type=attn_type, kv_heads=c.kv_heads_near(1)).but(gqa_ratio=ratio)
        kind = kind.but(layout=layout, kv_dtype=kv_dtype, scale=c.scales_among([None])[0])
        shapes = product(c.values("dtype"), c.values("head_size"), c.values("page_size"))
        shaped = (kind.but(dtype=d, head_size=head, page_size=page) for d, head, page in shapes)
        if not kind.contradiction() and (not kind.paged or kv_dtype in c.kv_dtypes):
            layers = (with_features(layer, (), c) for layer in shaped)
            yield from islice((layer for layer in layers if declared(layer, c)), 1)


def layer(choices: Choices, c: Capabilities, usual: bool = False) -> Case:
    found = _kind_of_layer(choices, c)

    def vary(field: str, options: Iterable[Any]) -> Case:
        return varied(choices, found, c, field, _USUAL.get(field, options) if usual else options)

    def vary_size(field: str) -> Case:
        given = getattr(c, f"{field}s")
        return vary(field, usual_or_any(choices, c.values(field), given, _EVERY[field]))

    def adding(feature: str) -> Case:
        changed = with_feature(found, feature, c, choices)
        return changed if declared(changed, c) else found

    found = vary("dtype", c.values("dtype"))
    found = vary_size("page_size") if found.paged else found
    found = vary_size("head_size") if found.value_size is None else found
    found = vary_size("gqa_ratio")
    is_light = found.page_size * found.head_size <= 2**14 and found.gqa_ratio <= 8
    listed = c.kv_heads if isinstance(c.kv_heads, tuple) else None
    found = vary("kv_heads", listed or ((1, 2, 2, 3, 4) if is_light else (1, 2)))
    for name in CASE_FEATURES:
        one_in = 8 if usual and name != "window" else 3
        is_common = name in c.features and name not in RARE_FEATURES
        if name in c.requires or (is_common and choices.sometimes(one_in)):
            found = adding(name)
    if c.variants and choices.sometimes(3):
        found = adding("variant")
    # Half the layers have none of the rarer features. The others have one, and now and then more.
    rare = in_order(RARE_FEATURES, c.features)
    counts = (0, 0, 0, 1) if usual else (0, 1, 0, 1, 0, 2, 0, 4)
    count = choices.pick(counts) if rare else 0
    for name in in_order(rare, {choices.pick(rare) for _ in range(count)}):
        found = adding(name)
    for field in ("window", "chunk"):
        if usual and getattr(found, field):
            found = vary(field, USUAL_WINDOWS)
    return found


def _kind_of_layer(choices: Choices, c: Capabilities) -> Case:
    """Return one of the simplest layers: mostly a decoder, in the first layout."""
    options = simplest_layers(c)
    favourites = ("attn_type", "decoder", 6), ("layout", None, 8), ("kv_dtype", "auto", 1)
    for field, usual, extra_weight in favourites:
        values = list(dict.fromkeys(getattr(option, field) for option in options))
        value = choices.pick(values + [usual] * extra_weight if usual in values else values)
        options = [option for option in options if getattr(option, field) == value]
    return options[0]


def cache_scales(choices: Choices, layer: Case) -> dict[str, float]:
    """Return `k_scale` and `v_scale`, which are 1 wherever the cache has no use for them."""
    has_layer_scale = layer.row_format.layer_scale if layer.row_format else layer.quantized
    usual: tuple[float, ...] = _INT8_SCALES if layer.kv_dtype == "int8" else _FP8_SCALES
    if not has_layer_scale or layer.scaling == "token_head":
        usual = (1.0,)
    names = ["k_scale"] if layer.latent else ["k_scale", "v_scale"]
    return {name: choices.pick(usual) for name in names}


def with_fine_int8_scales(case: Case) -> Case:
    """Give an int8 cache finer scales than 1, which would round the probes to zero."""
    if case.kv_dtype != "int8" or case.scaling == "token_head":
        return case
    return case.but(k_scale=0.037, v_scale=1.0 if case.latent else 0.0625)
