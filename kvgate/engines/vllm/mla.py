"""Build vLLM's MLA layer, dense or sparse, with an up-projection that only selects channels.

The gate's query and output have the latent's channels, where a model's have those of a head. So
the up-projection must lose nothing, and there are two ways to make one that does:

- With a latent of 512 channels it is the identity. That tests a decode on independent channels,
  but no compiled prefill takes heads so large.
- With a latent of 128 channels the layer has DeepSeek's own sizes. Its cache holds four copies of
  the gate's latent, each in another order, and each head reads K from one copy and V from the next.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.ops.attention.case import Case

RANK = 512  # the channels of the latent in vLLM's cache
_TORCH_PREFILL = "v1.attention.backends.mla.prefill.cpu_sdpa"


def head_sizes(is_sparse: bool) -> list[tuple[int, int]]:
    """Return the sizes of K and V in the gate. Some sparse models have no rotary channels."""
    return [(576, 512), (192, 128), *([(512, 512)] if is_sparse else [])]


def drives_prefills() -> bool:
    """Return whether this release has a prefill in torch, for where no compiled one can run."""
    return VLLM.has_module(_TORCH_PREFILL)


def dimensions(layer: Case) -> dict[str, int]:
    """Return the sizes that the model's configuration and the layer both have."""
    size = layer.value_channels
    return {
        "kv_lora_rank": RANK,
        "qk_nope_head_dim": size,
        "qk_rope_head_dim": layer.head_size - size,
        "v_head_dim": size,
    }


def row_size(layer: Case) -> int:
    """Return the head size that vLLM's cache has."""
    return RANK + layer.head_size - layer.value_channels if layer.latent else layer.head_size


def sources(layer: Case) -> Tensor:
    """Return which of the gate's channels each channel of a row in vLLM's cache holds."""
    size = layer.value_channels
    copies = [torch.arange(size).roll(copy) for copy in range(RANK // size)]
    return torch.cat([*copies, torch.arange(size, layer.head_size)]).to(VLLM.device)


def first_copy(layer: Case) -> Tensor:
    """Return the channels of a row in vLLM's cache that make up one row of the gate's."""
    rotary = torch.arange(RANK, row_size(layer))
    return torch.cat([torch.arange(layer.value_channels), rotary]).to(VLLM.device)


class _UpProjection(torch.nn.Module):
    """Takes the place of `kv_b_proj`. Its output is each head's K, and then that head's V."""

    def __init__(self, layer: Case) -> None:
        super().__init__()
        self.quant_method = VLLM.module("model_executor.layers.linear").UnquantizedLinearMethod()
        size, self._dtype = layer.value_channels, torch.get_default_dtype()
        copies = (torch.arange(layer.heads)[:, None] + torch.arange(2)) % (RANK // size)
        starts = copies[..., None] * size
        self._selected = (starts + (torch.arange(size) + copies[..., None]) % size).flatten()

    @property
    def weight(self) -> Tensor:
        return torch.eye(RANK, dtype=self._dtype, device=VLLM.device)[self._selected]

    def forward(self, latent: Tensor) -> tuple[Tensor, None]:
        return latent[..., self._selected], None


class _NoPrefill:
    """Takes the place of a prefill backend in a release that has none in torch."""

    def __init__(self, **_: Any) -> None:
        pass

    def clone(self) -> "_NoPrefill":
        return self


def _prefill_options(kind: type, layer: Case) -> dict[str, Any]:
    """Leave the prefill's backend to vLLM where one of its kernels can run."""
    if "prefill_backend_cls" not in inspect.signature(kind).parameters:
        return {}
    if not drives_prefills():
        return {"prefill_backend_cls": _NoPrefill}
    if not VLLM.posed and layer.value_channels < RANK:
        return {}
    return {"prefill_backend_cls": VLLM.module(_TORCH_PREFILL).CPUSDPAMLAPrefillBackend}


def attention(config: Any, layer: Case, scale: float, lists: Tensor | None, **names: Any) -> Any:
    """Return the layer. `lists` is the buffer that a sparse model's indexer would fill."""
    kind = VLLM.lookup("MLAAttention")
    options = _prefill_options(kind, layer)
    if layer.window:
        options["sliding_window"] = layer.window
    if lists is not None:
        options |= {"use_sparse": True, "topk_indices_buffer": lists[:, 0]}
    built = kind(
        num_heads=layer.heads,
        scale=scale,
        q_lora_rank=None,
        kv_b_proj=_UpProjection(layer),
        cache_config=config.cache_config,
        **dimensions(layer),
        **options,
        **names,
    )
    built.impl.dcp_world_size = 1  # older releases would ask a process group
    return built


def call(built: Any, layer: Case, query: Tensor, key: Tensor) -> Tensor:
    row, shape = key[..., sources(layer)], (len(query), layer.heads * layer.value_channels)
    return built(query, row[:, 0, :RANK], row[..., RANK:], output_shape=shape)
