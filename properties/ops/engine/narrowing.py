"""Shrink a real model's attention layers to a tiny model that short requests can exercise."""

import dataclasses
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ..attention.case import Case as AttentionCase
from .backend import Capabilities
from .case import ENGINE_FEATURES, Case
from .drawing import SOFTCAP
from .parts import Layer

_PAGE = 16


def for_model(c: Capabilities, model: Sequence[AttentionCase]) -> Capabilities:
    """Return capabilities whose cases all have one tiny layer of each kind that the model has."""
    layers: list[Layer] = []
    for layer in (_tiny(each) for each in model if not reason_against(each, c)):
        layers += [replace(layer, shares_cache=False), layer]
    if not layers:
        return c
    tiny = Case(layers=list(dict.fromkeys(layers)))
    features = {*ENGINE_FEATURES, *tiny.features} & {*c.features}
    if "chunked_local" in features:  # An engine captures no chunked layer in a CUDA graph.
        features.discard("cuda_graphs")
    return dataclasses.replace(c, layers=tiny.layers, features=features)


def reason_against(layer: AttentionCase, c: Capabilities) -> str | None:
    """Return why the tiny model cannot have a layer like this one, or None if it can."""
    if layer.attn_type != "decoder":
        return "the tiny model has only decoder layers"
    if lacking := layer.features - {*Case.feature_names()}:
        return f"the tiny model has no {min(lacking)}"
    if lacking := layer.features - {*c.features}:
        return f"the engine's attention backend has no {min(lacking)}"
    return None


def _tiny(layer: AttentionCase) -> Layer:
    """Return the layer with one KV head. A long window keeps only its place within a page."""
    fields = {name: getattr(layer, name) for name in Layer.__struct_fields__}
    fields["kv_heads"] = 1
    if layer.window:
        fields["window"] = min(layer.window, _PAGE + (layer.window - 1) % _PAGE + 1)
    fields["chunk"] = layer.chunk and 2 * _PAGE  # Drawing fits this to each case's page size.
    fields["softcap"] = layer.softcap and SOFTCAP
    return msgspec.convert(fields, Layer)
