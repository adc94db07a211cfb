"""The layers of widely served models, as one GPU of a usual deployment has them."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any, Literal, NamedTuple

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.model_config import (
    MODEL_FEATURES,
    latent_layers,
    on_one_gpu,
    with_lists,
)

Kind = tuple[str, frozenset[str]]


class ModelLayer(NamedTuple):
    model: str
    layer: Case
    context: int  # the most keys that a sequence can have
    fixed_length: bool  # every sequence has exactly `context` keys
    image_tokens: int  # the most tokens in one image
    float16: bool  # whether the model can be served in float16
    in_backend: Literal["always", "sometimes", "never"]  # whether a backend computes the layer


@cache
def layers() -> tuple[ModelLayer, ...]:
    text = resources.files(__package__).joinpath("table.toml").read_text(encoding="utf-8")
    return tuple(x for name, row in tomllib.loads(text).items() for x in _layers_of(name, row))


def _layers_of(name: str, row: dict[str, Any]) -> Iterator[ModelLayer]:
    for fields in row["layers"]:
        heads, kv_heads = fields.pop("heads")
        context = fields.pop("context", row["context"])
        rank, rotary = fields.pop("latent_rank", None), fields.pop("rotary", 0)
        topk = fields.pop("index_topk", None)
        fixed_length = fields.pop("fixed_length", False)
        in_backend = fields.pop("in_backend", "always")
        whole = Case(kv_heads=kv_heads, gqa_ratio=heads // kv_heads, **fields)
        for layer in with_lists(latent_layers(whole, rank, rotary), topk) if rank else [whole]:
            yield ModelLayer(
                model=name,
                layer=on_one_gpu(layer, row["tensor_parallel"]),
                context=context,
                fixed_length=fixed_length,
                image_tokens=row.get("image_tokens", 0),
                float16=row.get("float16", True),
                # vLLM never puts the expanded keys of an MLA prefill in a paged cache.
                in_backend="sometimes" if rank and not layer.latent else in_backend,
            )


def describes(case: object) -> bool:
    """Return whether the table has anything to say of a case. It holds only attention layers."""
    return isinstance(case, Case)


def kind_of(case: Any) -> Kind:
    """Return a case's attention type, and the features of the case that a model determines."""
    if not describes(case):
        return "", frozenset()
    return case.attn_type, case.features & MODEL_FEATURES


@cache
def by_kind() -> dict[Kind, list[ModelLayer]]:
    kinds: dict[Kind, list[ModelLayer]] = {}
    for each in layers():
        kinds.setdefault(kind_of(each.layer), []).append(each)
    return kinds


def same_layer(case: Case, layer: Case) -> bool:
    """Return whether a case has a layer's shape and features, with any number of KV heads."""
    names = "gqa_ratio", "head_size", "value_size", "scale", "window", "chunk", "softcap", "topk"
    return kind_of(case) == kind_of(layer) and all(
        getattr(case, name) == getattr(layer, name) for name in names
    )


def has_layer(case: Any) -> bool:
    return any(same_layer(case, each.layer) for each in by_kind().get(kind_of(case), ()))
