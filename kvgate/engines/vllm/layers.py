"""Build vLLM's attention layer for the settings of a case, as a model would build it."""

import copy
import inspect
import os
import typing
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.core.errors import located
from kvgate.engines.vllm.startup import VLLM
from kvgate.engines.vllm.variants import NAMED_CACHE_DTYPE, draft_tokens
from kvgate.properties.ops.attention.case import Case

_PREFIXES = "model.layers.0.attn", "model.layers.1.attn"


class Refused(Exception):
    """vLLM would not start with this configuration."""


class Capacity(NamedTuple):
    """The sizes that a server fixes when it starts."""

    pages: int = 64
    longest: int = 2048  # max_model_len
    seqs: int = 16
    tokens: int = 512
    graphs: bool = False  # whether steps are padded to the sizes of CUDA graphs


class Weights(NamedTuple):
    """The numbers that a layer takes from its model, and that a case does not give."""

    scale: float
    alibi_slopes: tuple[float, ...] | None
    sinks: tuple[float, ...] | None


class Selection(NamedTuple):
    member: Any  # the backend's entry in AttentionBackendEnum
    path: str  # the import path of the class to register under that entry

    def register(self) -> Any:
        """Register the class and return it. Classes may share an entry, so each use calls this."""
        VLLM.lookup("register_backend")(self.member, self.path)
        VLLM.lookup("_cached_get_attn_backend").cache_clear()
        return self.member.get_class()


class Layer(NamedTuple):
    config: Any
    attention: Any
    owner: Any  # the layer whose cache it uses: itself, unless it shares one


def cache_dtype_name(layer: Case) -> str:
    """Return the value of --kv-cache-dtype for a layer, or raise Refused if there is none."""
    if layer.scaling == "token_head":
        if layer.kv_dtype == "float8_e5m2":
            raise Refused("vLLM has no e5m2 cache with a scale for each token")
        if layer.kv_dtype == "float8_e4m3fnuz":
            raise Refused("vLLM scales each token to 224 in e4m3fnuz, where kvgate expects 240")
        return "fp8_per_token_head" if layer.fp8 else "int8_per_token_head"
    if layer.kv_dtype == "int8":
        raise Refused("vLLM has no int8 cache with fixed scales")
    if layer.kv_dtype == "float8_e5m2":
        return "fp8_e5m2"
    if layer.variant == NAMED_CACHE_DTYPE and layer.dtype != "float32":
        return "fp8_e4m3" if layer.fp8 else layer.dtype
    return "fp8" if layer.fp8 else "auto"


@cache
def _default_config(config: Any, device: torch.device) -> Any:
    eager = config.CompilationConfig(
        mode=0, cudagraph_mode=config.CUDAGraphMode.NONE, custom_ops=["none"]
    )
    return config.VllmConfig(
        device_config=config.DeviceConfig(device.type), compilation_config=eager
    )


def _config(member: Any, layer: Case, capacity: Capacity) -> Any:
    """Return a real VllmConfig. Its model's part has only the settings that attention reads."""
    config = copy.copy(_default_config(VLLM.module("config"), VLLM.device))

    def override(name: str, **fields: Any) -> None:
        if hasattr(config, name):
            setattr(config, name, part := copy.copy(getattr(config, name)))
            vars(part).update(fields)

    override("compilation_config", static_forward_context={})
    override("kernel_config", enable_jit_warmup=False)
    override("attention_config", backend=member, use_non_causal="non_causal" in layer.features)
    override("scheduler_config", max_num_seqs=capacity.seqs, max_num_batched_tokens=capacity.tokens)
    override(
        "cache_config",
        block_size=layer.page_size,
        user_specified_block_size=layer.paged,
        cache_dtype=cache_dtype_name(layer),
        num_gpu_blocks=capacity.pages,
    )
    rank, rotary = layer.value_channels, layer.head_size - layer.value_channels
    latent = {
        "kv_lora_rank": rank,
        "qk_nope_head_dim": rank,
        "qk_rope_head_dim": rotary,
        "v_head_dim": rank,
    }
    text = SimpleNamespace(model_type="kvgate", **latent if layer.latent else {})
    config.model_config = _PartialConfig(
        dtype=getattr(torch, layer.dtype),
        max_model_len=capacity.longest,
        is_mm_prefix_lm=layer.prefix_ranges,
        use_mla=layer.latent,
        hf_config=text,
        hf_text_config=text,
        get_num_attention_heads=lambda _: layer.heads,
        get_num_kv_heads=lambda _: layer.kv_heads,
        get_head_size=lambda: layer.head_size,
    )
    if drafts := draft_tokens(layer.variant):
        config.speculative_config = _PartialConfig(
            num_speculative_tokens=drafts,
            max_num_new_slots_for_drafting=0,
            speculator_config=_PartialConfig(),
        )
    return config


class _PartialConfig(SimpleNamespace):
    """A part of vLLM's configuration in which every setting that is not given is None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None


def set_value_size(backend: Any, layer: Case) -> None:
    """Set V's head size as a model does, if the backend keeps that size on its class."""
    if hasattr(backend, "set_head_size_v"):
        backend.set_head_size_v(layer.value_channels)


def make(
    selection: Selection,
    layer: Case,
    weights: Weights,
    capacity: Capacity,
    forced: bool = False,
) -> Layer:
    """Build the layer. Raise Refused, with vLLM's reason, if vLLM does not accept the settings.

    With `forced`, the layer is handed its backend, so vLLM selects and validates nothing.
    """
    if cache_dtype_name(layer) not in typing.get_args(VLLM.module("config.cache").CacheDType):
        raise Refused(f"{VLLM.label} has no --kv-cache-dtype {cache_dtype_name(layer)}")
    member, backend = selection.member, selection.register()
    set_value_size(backend, layer)
    chosen = {"attn_backend": backend} if forced else {}
    config = _config(member, layer, capacity)
    if not hasattr(config, "attention_config"):  # older releases read the environment
        os.environ["VLLM_ATTENTION_BACKEND"] = member.name
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, layer.dtype))
    try:
        with VLLM.module("config").set_current_vllm_config(config), VLLM.device:
            build = _mla_attention if layer.latent else _attention
            owner = attention = build(config, layer, weights, prefix=_PREFIXES[0], **chosen)
            if layer.shares_cache:
                shared = {"prefix": _PREFIXES[1], "kv_sharing_target_layer_name": _PREFIXES[0]}
                attention = build(config, layer, weights, **shared, **chosen)
    except (ValueError, NotImplementedError, AssertionError) as error:
        listed = str(error).rpartition("Reason: ")[2].strip("[]'")
        reason = listed.replace("', '", "; ") or located(error)
        raise Refused(f"vLLM refuses it: {reason.splitlines()[0][:200]}") from None
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise Refused(f"vLLM's layer takes no {str(error).rpartition('argument ')[2]}") from None
    finally:
        torch.set_default_dtype(dtype)
    if not isinstance(attention.impl, backend.get_impl_cls()):
        raise Refused(f"vLLM gives this layer to {type(attention.impl).__name__}")
    if not forced:
        _check_as_a_server(attention.attn_backend, layer)
    return Layer(config, attention.to(VLLM.device), owner)


def make_any(selection: Selection, layer: Case) -> Layer:
    """Build the layer with arbitrary weights, to learn whether and how vLLM accepts it."""
    by_head = (0.5,) * layer.heads
    slopes, sinks = by_head if layer.alibi else None, by_head if layer.sinks else None
    return make(selection, layer, Weights(layer.softmax_scale, slopes, sinks), Capacity())


def _check_as_a_server(backend: Any, layer: Case) -> None:
    """Raise Refused for settings that vLLM's models or runner refuse, but its layer accepts."""

    def says(question: str, *arguments: Any) -> bool:
        return hasattr(backend, question) and getattr(backend, question)(*arguments)

    if "non_causal" in layer.features and not says("supports_non_causal"):
        raise Refused("the backend has no non-causal decoder")
    if layer.prefix_ranges and not says("supports_mm_prefix"):
        raise Refused("the backend has no prefix ranges")
    if layer.scaling == "head" and not says("supports_per_head_quant_scales"):
        raise Refused("the backend has no scales for each head")
    is_uneven = "uneven_heads" in layer.features
    if is_uneven and not says("supports_head_size_v", layer.head_size, layer.value_size):
        raise Refused("the backend does not take these sizes of K and V")
    if is_uneven and layer.attn_type == "encoder_decoder":
        raise Refused("vLLM's cross-attention has a cache with one size for K and V")
    if layer.chunk and layer.chunk % layer.page_size:
        raise Refused("vLLM needs a page size that divides the chunk")


def _attention(config: Any, layer: Case, weights: Weights, **names: Any) -> Any:
    # A model's sinks have its dtype, which is the default one here.
    sinks = None if weights.sinks is None else torch.tensor(weights.sinks, device=VLLM.device)
    options: dict[str, Any] = {
        "alibi_slopes": list(weights.alibi_slopes) if weights.alibi_slopes else None,
        "use_alibi_sqrt": layer.alibi_sqrt or None,
        "logits_soft_cap": layer.softcap,
        "per_layer_sliding_window": layer.window,
        "attention_chunk_size": layer.chunk,
        "mm_prefix_clamp_sliding_window": layer.clamped_ranges or None,
        "head_size_v": layer.value_size,
        "sinks": sinks,
        "attn_type": "encoder" if layer.attn_type == "encoder" else None,
    }
    kinds = {"encoder_only": "EncoderOnlyAttention", "encoder_decoder": "CrossAttention"}
    kind = VLLM.lookup(
        "ChunkedLocalAttention" if layer.chunk else kinds.get(layer.attn_type, "Attention")
    )
    return kind(
        num_heads=layer.heads,
        head_size=layer.head_size,
        scale=weights.scale,
        num_kv_heads=layer.kv_heads,
        cache_config=config.cache_config,
        **names,
        **{name: value for name, value in options.items() if value is not None},
    )


class _Identity(torch.nn.Module):
    """Replaces MLA's up-projection, so that a head's query and output are the latent ones."""

    def __init__(self, heads: int, rank: int) -> None:
        super().__init__()
        self.quant_method = VLLM.module("model_executor.layers.linear").UnquantizedLinearMethod()
        self._sizes, self._like = (heads, rank), torch.empty(0, device=VLLM.device)

    @property
    def weight(self) -> Tensor:
        heads, rank = self._sizes
        return torch.eye(rank).to(self._like).repeat(2 * heads, 1)


class _NoPrefill:
    """Replaces MLA's prefill backend, which is compiled and is not tested here."""

    def __init__(self, **_: Any) -> None:
        pass

    def clone(self) -> "_NoPrefill":
        return self


def _mla_attention(config: Any, layer: Case, weights: Weights, **names: Any) -> Any:
    kind, rank = VLLM.lookup("MLAAttention"), layer.value_channels
    options: dict[str, Any] = {"sliding_window": layer.window} if layer.window else {}
    if lacking := layer.features - {"mla", "window", "kv_sharing"}:
        raise Refused(f"vLLM's MLA layer takes no {min(lacking)}")
    if "prefill_backend_cls" in inspect.signature(kind).parameters:
        options["prefill_backend_cls"] = _NoPrefill
    attention = kind(
        num_heads=layer.heads,
        scale=weights.scale,
        qk_nope_head_dim=rank,
        qk_rope_head_dim=layer.head_size - rank,
        v_head_dim=rank,
        q_lora_rank=None,
        kv_lora_rank=rank,
        kv_b_proj=_Identity(layer.heads, rank),
        cache_config=config.cache_config,
        **options,
        **names,
    )
    attention.impl.dcp_world_size = 1  # older releases would ask a process group
    return attention
