"""Build vLLM's attention layer for the settings of a case, as a model would build it."""

import copy
import os
import re
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from kvgate.core.errors import located
from kvgate.engines.vllm import mla
from kvgate.engines.vllm.block_sparse import BlockSparseAttention
from kvgate.engines.vllm.startup import VLLM
from kvgate.engines.vllm.variants import NAMED_CACHE_DTYPE, SPARSE_PREFILL, draft_tokens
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
        if self.path.startswith("vllm."):
            VLLM.module(self.path.removeprefix("vllm.").rpartition(".")[0])
        VLLM.lookup("register_backend")(self.member, self.path)
        VLLM.lookup("_cached_get_attn_backend").cache_clear()
        return self.member.get_class()


class Layer(NamedTuple):
    config: Any
    attention: Any
    owner: Any  # the layer whose cache it uses: itself, unless it shares one
    lists: Tensor | None  # [tokens, lists, k]: where a sparse model's indexer leaves its choice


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

    is_always_sparse = layer.variant == SPARSE_PREFILL or layer.shares_cache  # as vLLM demands
    override("compilation_config", static_forward_context={})
    override("kernel_config", enable_jit_warmup=False)
    override("attention_config", backend=member, use_non_causal="non_causal" in layer.features)
    override("attention_config", sparse_mla_force_mqa=is_always_sparse)
    override("scheduler_config", max_num_seqs=capacity.seqs, max_num_batched_tokens=capacity.tokens)
    override(
        "cache_config",
        block_size=layer.page_size,
        user_specified_block_size=layer.paged,
        cache_dtype=cache_dtype_name(layer),
        num_gpu_blocks=capacity.pages,
    )
    text = SimpleNamespace(model_type="kvgate", num_attention_heads=layer.heads)
    if layer.latent:
        vars(text).update(mla.dimensions(layer))
    if layer.topk:
        setattr(text, "index_topk" if layer.latent else "index_topk_blocks", layer.topk)
    config.model_config = _PartialConfig(
        dtype=getattr(torch, layer.dtype),
        max_model_len=capacity.longest,
        is_mm_prefix_lm=layer.prefix_ranges,
        use_mla=layer.latent,
        hf_config=text,
        hf_text_config=text,
        get_num_attention_heads=lambda _: layer.heads,
        get_num_kv_heads=lambda _: layer.kv_heads,
        get_head_size=lambda: mla.row_size(layer),
        model_arch_config=_PartialConfig(total_num_attention_heads=layer.heads),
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


@contextmanager
def as_a_worker(config: Any) -> Iterator[None]:
    """Set the globals that a worker on one GPU has: its configuration, workspace and group."""
    if VLLM.has_module("v1.worker.workspace"):
        workspace = VLLM.module("v1.worker.workspace")
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(VLLM.device)
    groups = VLLM.module("distributed.parallel_state")
    group = groups._TP or SimpleNamespace(world_size=1, rank_in_group=0)
    with (
        VLLM.module("config").set_current_vllm_config(config),
        mock.patch.object(groups, "_TP", group),
    ):
        yield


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
    lists = None
    if layer.topk:
        shape = capacity.tokens, layer.kv_heads, layer.topk
        lists = torch.full(shape, -1, dtype=torch.int32, device=VLLM.device)
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, layer.dtype))
    try:
        with as_a_worker(config), VLLM.device:
            build = partial(_any_attention, config, layer, weights, backend, lists, **chosen)
            owner = attention = build(prefix=_PREFIXES[0])
            if layer.shares_cache:
                attention = build(prefix=_PREFIXES[1], kv_sharing_target_layer_name=_PREFIXES[0])
    except (ValueError, NotImplementedError, AssertionError) as error:
        listed = str(error).rpartition("Reason: ")[2].strip("[]'\"")
        reason = re.sub(r"""['"], ['"]""", "; ", listed) or located(error)
        raise Refused(f"vLLM refuses it: {reason.splitlines()[0][:200]}") from None
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise Refused(f"vLLM's layer takes no {str(error).rpartition('argument ')[2]}") from None
    finally:
        torch.set_default_dtype(dtype)
    if not isinstance(attention.impl, backend.get_impl_cls()):
        raise Refused(f"vLLM gives this layer to {type(attention.impl).__name__}")
    if layer.latent and attention.kv_cache_dtype != cache_dtype_name(layer):
        raise Refused(f"vLLM turns this cache into {attention.kv_cache_dtype}, which is not driven")
    if not forced:
        _check_as_a_server(attention.attn_backend, layer)
    return Layer(config, attention.to(VLLM.device), owner, lists)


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


def _any_attention(
    config: Any, layer: Case, weights: Weights, backend: Any, lists: Tensor | None, **names: Any
) -> Any:
    """Return the kind of layer that a model with these settings has."""
    if layer.latent:
        if lacking := layer.features - {"mla", "token_sparse", "window", "kv_sharing"}:
            raise Refused(f"vLLM's MLA layer takes no {min(lacking)}")
        return mla.attention(config, layer, weights.scale, lists, **names)
    if lists is None:
        return _attention(config, layer, weights, **names)
    if lacking := layer.features - {"block_sparse"}:
        raise Refused(f"vLLM's block-sparse layer takes no {min(lacking)}")
    return BlockSparseAttention(config, layer, weights.scale, lists, backend, names["prefix"])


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
