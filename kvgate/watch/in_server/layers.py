"""Read what a model asked of each attention layer, and choose the layers to record.

The settings come from the arguments with which a layer was built. Its backend is not asked, since
a backend that drops a setting is one of the faults to be found.
"""

import re
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from kvgate.core.vocabulary import spelled
from kvgate.watch.messages import Layer

# The arguments with which the model built each of its `Attention` layers.
ARGUMENTS: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
_PLAIN_CACHES = ("auto", "float16", "bfloat16")
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")


def why_not_watchable(runner: Any) -> str | None:
    if not hasattr(runner, "prepare_attn"):
        return "kvgate follows only the model runner that VLLM_USE_V2_MODEL_RUNNER=1 selects"
    config = runner.vllm_config
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "under context parallelism, no worker has all the keys of a request"
    if parallel.use_ubatching:
        return "the server splits its steps into microbatches"
    if config.attention_config.use_non_causal or getattr(config, "diffusion_config", None):
        return "the model's decoder is not causal"
    return None


def stateful_layers(runner: Any) -> dict[str, Any]:
    """Return every layer of the model that has a cache or a state, by name and in order."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    layers = runner.vllm_config.compilation_config.static_forward_context
    return {name: x for name, x in layers.items() if isinstance(x, AttentionLayerBase)}


def why_not_judged(name: str, layer: Any, runner: Any) -> str | None:
    from vllm.model_executor.layers import attention

    config = runner.vllm_config
    if name in getattr(runner.speculator, "draft_attn_layer_names", ()):
        return "they belong to the draft model"
    if type(layer) not in (attention.Attention, attention.ChunkedLocalAttention):
        return f"they are of the class {type(layer).__name__}"
    if layer.attn_type != "decoder":
        return f"their type is {layer.attn_type}"
    options = ARGUMENTS[layer].get("extra_impl_args", {})
    for option in sorted(options.keys() - {"sinks"}):
        if options[option] is not None:
            return f"they have the option {option}"
    if layer.kv_cache_dtype not in (*_PLAIN_CACHES, *_FP8_CACHES):
        return f"their cache is {layer.kv_cache_dtype}"
    if getattr(layer, "kv_cache_update_bypass", False):
        return "another kernel writes their cache"
    if layer.kv_sharing_target_layer_name and config.cache_config.kv_sharing_fast_prefill:
        return "--kv-sharing-fast-prefill gives them only some of the tokens"
    if layer.use_direct_call and config.compilation_config.mode:
        return "this platform compiles them into the model, unless it is given --enforce-eager"
    return None


def number_of(name: str) -> int | None:
    """Return 3 for a name such as "model.layers.3.self_attn.attn"."""
    match = re.search(r"\d+", name)
    return int(match[0]) if match else None


def owner_of(name: str, layers: dict[str, Any]) -> str:
    while target := layers[name].kv_sharing_target_layer_name:
        name = target
    return name


def chosen(layers: dict[str, Any], numbers: Collection[int], everything: bool) -> list[str]:
    """Return the layers to judge: by default, the first and the last of each kind."""
    if numbers:
        return [name for name in layers if number_of(name) in numbers]
    if everything:
        return list(layers)
    kinds: dict[object, list[str]] = {}
    for name, x in layers.items():
        sizes = x.num_heads, x.num_kv_heads, x.head_size, x.head_size_v
        kind = x.attn_backend, x.kv_cache_dtype, x.kv_sharing_target_layer_name is None, sizes
        kinds.setdefault((kind, *_settings(x).values(), *weights_of(x)), []).append(name)
    ends = {name for names in kinds.values() for name in (names[0], names[-1])}
    return [name for name in layers if name in ends]


def described(name: str, layers: dict[str, Any], runner: Any) -> Layer:
    """Return what the judge must know of a layer. Its cache must exist already."""
    from vllm.platforms import current_platform

    layer, owner, pool = layers[name], owner_of(name, layers), runner.kv_cache_config
    group = next(n for n, x in enumerate(pool.kv_cache_groups) if owner in x.layer_names)
    kv_dtype = "auto"
    if layer.kv_cache_dtype in _FP8_CACHES:
        is_e5m2 = layer.kv_cache_dtype == "fp8_e5m2"
        kv_dtype = "float8_e5m2" if is_e5m2 else spelled(current_platform.fp8_dtype())
    slopes = ARGUMENTS[layer].get("alibi_slopes")
    return Layer(
        name=name,
        backend=layer.attn_backend.get_name(),
        owner=owner,
        group=group,
        page_size=runner.kernel_block_sizes[group],
        slots=pool.num_blocks * runner.block_tables.block_sizes[group],
        kv_dtype=kv_dtype,
        settings=_settings(layer) | {"alibi_slopes": slopes and [float(x) for x in slopes]},
    )


def _settings(layer: Any) -> dict[str, Any]:
    return {
        "scale": float(ARGUMENTS[layer]["scale"]),
        "window": layer.sliding_window,
        "chunk": getattr(layer, "attention_chunk_size", None),
        "softcap": ARGUMENTS[layer].get("logits_soft_cap"),
        "alibi_sqrt": layer.use_alibi_sqrt,
    }


def weights_of(layer: Any) -> dict[str, Tensor]:
    """Return the tensors that a layer's attention depends on. A server may load new ones."""
    weights = {"sinks": ARGUMENTS[layer].get("extra_impl_args", {}).get("sinks")}
    if layer.kv_cache_dtype in _FP8_CACHES:
        weights |= {"q_scale": layer._q_scale, "k_scale": layer._k_scale, "v_scale": layer._v_scale}
    return {name: x.detach() for name, x in weights.items() if x is not None}
