"""Describe a model's attention layers as cases, and guess them from its config.json."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from .capabilities import Capabilities
from .case import Case
from .excerpt import ranges_of
from .features import FEATURES

_ARCHITECTURE = {name for name, feature in FEATURES.items() if feature.architectural}
# The features that follow from which model is served, and not from the server's settings.
MODEL_FEATURES = frozenset({*_ARCHITECTURE, "kv_sharing", "prefix_ranges", "clamped_ranges"})
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
MOST_LAYERS = 4096
_ENCODERS = ("bert", "electra", "mpnet")
# The values of model_type whose engines let an image's tokens see each other in every layer.
_IMAGE_RANGES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
# The names that configs give to layers without softmax attention and with a state of their own.
_RECURRENT_TYPES = ("linear_attention", "mamba", "recurrent", "conv")
SPARSE = "the model's sparse selection of keys (its layers were checked as dense attention)"
SPARSE_LATENT = "the model's indexer (its latent layers were given lists of keys)"


class Layers(NamedTuple):
    cases: tuple[Case, ...] = ()  # one for each kind of layer, with no lengths
    left_out: tuple[str, ...] = ()  # the model's other parts; each completes "Not checked: "


def in_words(layer: Case) -> str:
    """Return a name for a kind of layer, such as "decoder layers (heads 8/4/256, window 512)"."""
    features = [x.words(layer) for x in layer.used_features if x.name in MODEL_FEATURES]
    heads = f"heads {layer.heads}/{layer.kv_heads}/{layer.head_size}"
    return f"{layer.attn_type} layers ({', '.join([heads, *filter(None, features)])})"


def numbered(layers: Iterable[int]) -> str:
    """Return the numbers of layers as a phrase, such as "layers 0-2, 4"."""
    numbers = sorted(set(layers))
    runs = (f"{a}-{b - 1}" if b > a + 1 else str(a) for a, b in ranges_of(numbers))
    return f"{'layer' if len(numbers) == 1 else 'layers'} {', '.join(runs)}"


def some_layers(numbers: Collection[int], total: int, what: str) -> str:
    """Return a phrase such as "the recurrent part of 3 of the model's 4 layers (layers 0-2)"."""
    return f"the {what} of {len(numbers)} of the model's {total} layers ({numbered(numbers)})"


def text_fields(config: Any) -> dict[str, Any]:
    """Return the part of a config that describes its language model."""
    if not isinstance(config, dict):
        raise ValueError("a model's config is a JSON object")
    for name in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(name), dict):
            return text_fields(config[name])
    return config


def latent_layers(layer: Case, rank: int, rotary: int) -> list[Case]:
    """Return the two forms of an MLA layer: latent for decodes, and expanded for prefills."""
    decode = layer.but(
        kv_heads=1,
        gqa_ratio=layer.heads,
        head_size=rank + rotary,
        value_size=rank if rotary else None,  # With no rotary part, V is all of K.
        latent=rotary > 0,
    )
    return [each.but(scale=layer.softmax_scale) for each in (decode, layer)]


def with_lists(layers: Iterable[Case], topk: int | None) -> list[Case]:
    """Give each latent layer lists of `topk` keys. As in DeepSeek V3.2, the others stay dense."""
    return [layer.but(topk=topk) if layer.latent else layer for layer in layers]


def with_images(layers: Iterable[Case], config: dict[str, Any]) -> list[Case]:
    """Return the layers, with a copy of each in which an image's tokens see each other."""
    layers = list(layers)
    decoders = [layer for layer in layers if layer.attn_type == "decoder"]
    if text_fields(config).get("use_bidirectional_attention") == "vision":  # as in Gemma 4
        windowed = (layer for layer in decoders if layer.window)
        return [*layers, *(x.but(prefix_ranges=True, clamped_ranges=True) for x in windowed)]
    if config.get("model_type") in _IMAGE_RANGES:
        return [*layers, *(layer.but(prefix_ranges=True) for layer in decoders)]
    return layers


def on_one_gpu(layer: Case, gpus: int) -> Case:
    """Return one GPU's share of a layer. KV heads are divided, or replicated if too few."""
    if layer.heads % gpus:
        raise ValueError(f"{layer.heads} query heads cannot be divided among {gpus} GPUs")
    if layer.kv_heads % gpus and gpus % layer.kv_heads:
        raise ValueError(
            f"{layer.kv_heads} KV heads can be neither divided among {gpus} GPUs nor replicated"
        )
    kv_heads = max(1, layer.kv_heads // gpus)
    return layer.but(kv_heads=kv_heads, gqa_ratio=layer.heads // gpus // kv_heads)


def layers_of(config: Any) -> list[Case]:
    """Guess each kind of layer, with no lengths. A ValueError names the field that is wrong."""
    config = text_fields(config)

    def size(*names: str, default: int | None = None) -> int:
        name = next((name for name in names if config.get(name) is not None), None)
        value = config[name] if name else default
        if type(value) is not int or value < 1:
            raise ValueError(f"{name or names[0]} must be a positive integer, not {value!r}")
        return value

    heads = size(*_HEADS)
    if config.get("kv_lora_rank"):
        rank, rotary = size("kv_lora_rank"), size("qk_rope_head_dim")
        whole, value = size("qk_nope_head_dim") + rotary, size("v_head_dim")
        expanded = Case(
            kv_heads=heads, head_size=whole, value_size=value if value != whole else None
        )
        return latent_layers(expanded.but(scale=whole**-0.5), rank, rotary)

    shared = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if shared else size(*_KV_HEADS, default=heads)
    if heads % kv_heads:
        raise ValueError(f"{_KV_HEADS[0]}: {heads} query heads cannot share {kv_heads} KV heads")
    if config.get("head_dim") or config.get("d_kv"):
        head_size = size("head_dim", "d_kv")
    else:
        head_size = size("hidden_size", "n_embd", "d_model", "dim", "n_embed") // heads
    kind = str(config.get("model_type"))
    layer = Case(
        kv_heads=kv_heads,
        gqa_ratio=heads // kv_heads,
        head_size=head_size,
        softcap=config.get("attn_logit_softcapping") or None,
        alibi=bool(config.get("alibi")) or kind in ("bloom", "mpt"),
        sinks=kind == "gpt_oss",
    )
    if type(scalar := config.get("query_pre_attn_scalar")) in (int, float) and scalar > 0:
        layer = layer.but(scale=scalar**-0.5)
    if config.get("is_encoder_decoder"):
        encoder = layer.but(attn_type="encoder", causal=False)
        return [layer, encoder, encoder.but(attn_type="encoder_decoder")]
    if any(name in kind for name in _ENCODERS) and not config.get("is_decoder"):
        return [layer.but(attn_type="encoder_only", causal=False)]
    layers = [layer]
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        layers.append(layer.but(window=size("sliding_window")))
    if config.get("attention_chunk_size"):
        layers.append(layer.but(chunk=size("attention_chunk_size")))
    return layers


def recurrent_layers(config: Any) -> list[str]:
    """Return a phrase for the layers that a config's usual fields call recurrent, if any."""
    config = text_fields(config)
    types = config.get("layer_types") or config.get("layers_block_type")
    total, interval = config.get("num_hidden_layers"), config.get("full_attention_interval")
    if isinstance(types, list):
        total, numbers = len(types), [n for n, x in enumerate(types) if x in _RECURRENT_TYPES]
    elif type(total) is int and type(interval) is int and 0 < interval <= total <= MOST_LAYERS:
        numbers = [n for n in range(total) if (n + 1) % interval]
    else:
        return []
    return [some_layers(numbers, total, "recurrent part")] if numbers else []


def narrowed(c: Capabilities, layer: Case) -> Capabilities:
    """Return the part of `c` that one layer of a model uses. It requires the layer's features."""
    pair = [(layer.head_size, layer.value_channels)]
    sizes: dict[str, Any] = {"latent_sizes" if layer.latent else "uneven_sizes": pair}
    # Declaring causal_flags, say, would bring non_causal back, though the model decides that.
    dependent = {name for name, x in FEATURES.items() if MODEL_FEATURES.intersection(x.needs)}
    return dataclasses.replace(
        c,
        attn_types=[layer.attn_type],
        gqa_ratios=[layer.gqa_ratio],
        topk_sizes=[layer.topk] if layer.topk else c.topk_sizes,
        features={*c.features} - MODEL_FEATURES - dependent,
        requires={*c.requires, *layer.features},
        **(sizes if layer.value_size or layer.latent else {"head_sizes": [layer.head_size]}),
    )


def named_modules(paths: list[str]) -> str:
    """Return a phrase such as "layers 0, 2 of model.layers.*.self_attn"."""
    numbers, others = defaultdict(list), []
    for path in dict.fromkeys(paths):
        if match := re.fullmatch(r"(.*?\.)(\d+)(\..*)", path):
            numbers[f"{match[1]}*{match[3]}"].append(int(match[2]))
        else:
            others.append(path)
    stacks = (f"{numbered(each)} of {pattern}" for pattern, each in numbers.items())
    return " and ".join([*stacks, *others])
