"""A template is an edge case that has not yet been fitted to a backend.

It holds fields of a case, and may hold three more keys:

    feature   the names of the features that the case must have, separated by spaces
    only      capabilities that narrow how those features are drawn
    exactly   if this is present, no other page size may stand in for the template's
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from kvgate.core import vocabulary
from kvgate.core.sizes import allows
from kvgate.core.vocabulary import in_order
from kvgate.properties.search.drawing import Template
from kvgate.properties.search.steps import adapted

from ..capabilities import Capabilities
from ..case import Case
from ..hazards import HAZARDS
from .drawing import with_fine_int8_scales
from .features import with_features

FP8_SCALES = {"k_scale": 0.037, "v_scale": 0.3}
_NOT_FIELDS = ("feature", "exactly", "only")


def template(
    property: str, inputs: str, seqs: list[tuple[int, int]], *hazards: str, **layer: Any
) -> Template:
    return {"property": property, "inputs": inputs, "seqs": seqs, "hazards": hazards, **layer}


def census(seqs: list[tuple[int, int]], *hazards: str, **layer: Any) -> Template:
    return template("visibility", "census", seqs, *hazards, **layer)


def fits(template: Template, c: Capabilities, seed: int) -> Iterator[Case]:
    """Yield the cases that fit a template, the closest first. Only sizes and dtypes may differ."""
    fields = {name: value for name, value in template.items() if name not in _NOT_FIELDS}
    features = {*template.get("feature", "").split()}
    narrowed = dataclasses.replace(c, **template["only"]) if "only" in template else c

    def nearest(field: str, options: tuple[int, ...]) -> list[int]:
        wanted = template.get(field)
        if field == "page_size" and "exactly" in template:
            return [template[field]]
        if wanted is None:
            return list(options[:4])
        exact = [wanted] if allows(getattr(c, f"{field}s"), wanted) else []
        return [*exact, *sorted(options, key=lambda size: abs(size - wanted))[:3]]

    def named(field: str, known: tuple[str, ...]) -> list[str]:
        return [template[field]] if field in template else in_order(known, getattr(c, f"{field}s"))

    choices: dict[str, list[Any]] = {
        "attn_type": named("attn_type", vocabulary.ATTN_TYPES)[:1],
        "kv_dtype": named("kv_dtype", vocabulary.KV_DTYPES),
        "gqa_ratio": nearest("gqa_ratio", c.values("gqa_ratio")),
        "kv_heads": [c.kv_heads_near(template.get("kv_heads", 1))],
        "head_size": nearest("head_size", c.values("head_size")),
        "page_size": nearest("page_size", c.values("page_size")),
        "dtype": [*named("dtype", vocabulary.DTYPES), *in_order(vocabulary.DTYPES, c.dtypes)],
    }
    for values in itertools.product(*choices.values()):
        case = Case().but(**fields | dict(zip(choices, values, strict=True)), seed=seed)
        case = case.but(causal=case.causal and case.attn_type == "decoder")
        if not case.paged:
            case = case.but(kv_dtype="auto", k_scale=1.0, v_scale=1.0)
        case = case.but(seqs=adapted(case.seqs, case, c))
        case = with_features(case, features, narrowed)
        if case.property != "write":
            case = with_fine_int8_scales(case)
        if not c.takes_scale(case):
            case = case.but(scale=c.scales_among([None])[0])
        if not features <= case.features <= {*c.features} or any(map(c.waives, case.hazards)):
            return
        if not case.tokens or not all(HAZARDS[name].applies(case) for name in case.hazards):
            return
        shuffled = ["shuffled_pages"] if case.paged and not case.script else []
        yield case.but(hazards=in_order(HAZARDS, {*case.hazards, *shuffled}))
