"""A model's attention layers, from its Hugging Face config.json."""

import dataclasses
from typing import Any

from kvgate.properties.features import FEATURES
from kvgate.properties.spec.capabilities import Capabilities
from kvgate.properties.spec.case import Case

# The features that a model's architecture fixes. How it is served decides the others.
_ARCHITECTURE = {name for name, feature in FEATURES.items() if feature.architectural}
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_ENCODERS = ("bert", "electra", "mpnet")


def layers_of(config: Any) -> list[Case]:
    """One case for each kind of layer, with no lengths. Raises ValueError, naming the field."""
    if not isinstance(config, dict):
        raise ValueError("a model's config is a JSON object")
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]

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
        decode = Case(gqa_ratio=heads, head_size=rank + rotary, value_size=rank, latent=True)
        prefill = Case(
            kv_heads=heads, head_size=whole, value_size=value if value != whole else None
        )
        return [layer.but(scale=whole**-0.5) for layer in (decode, prefill)]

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
    if config.get("is_encoder_decoder"):
        others = [
            layer.but(attn_type=name, causal=False) for name in ("encoder", "encoder_decoder")
        ]
        return [layer, *others]
    if any(name in kind for name in _ENCODERS) and not config.get("is_decoder"):
        return [layer.but(attn_type="encoder_only", causal=False)]
    layers = [layer]
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        layers.append(layer.but(window=size("sliding_window")))
    if config.get("attention_chunk_size"):
        layers.append(layer.but(chunk=size("attention_chunk_size")))
    return layers


def narrowed(c: Capabilities, layer: Case) -> Capabilities:
    """What is left of `c` for a layer of a model. The layer's own features are in every case."""
    pair = [(layer.head_size, layer.value_channels)]
    sizes: dict[str, Any] = {"latent_sizes" if layer.latent else "uneven_sizes": pair}
    return dataclasses.replace(
        c,
        attn_types=[layer.attn_type],
        gqa_ratios=[layer.gqa_ratio],
        features={*c.features} - _ARCHITECTURE,
        requires={*c.requires, *layer.features},
        **(sizes if layer.value_size else {"head_sizes": [layer.head_size]}),
    )
