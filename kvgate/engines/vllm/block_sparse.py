"""Stand in for the layer of MiniMax M3, which is the one block-sparse layer that vLLM has.

The model's own layer also projects, normalises and rotates, and runs the indexer. This one keeps
what is left: it lets the model choose the implementation, writes the cache and attends.
"""

from typing import Any

import torch
from torch import Tensor

from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.ops.attention.case import Case

BLOCK = 128  # the keys in a block of the model's lists
_HOME = "models.minimax_m3.common.sparse_attention"


class BlockSparseAttention(torch.nn.Module):
    def __init__(
        self, config: Any, layer: Case, scale: float, lists: Tensor, backend: Any, prefix: str
    ) -> None:
        """Raise ValueError if the model would not run this backend with these settings."""
        super().__init__()
        if not VLLM.has_module(_HOME):
            raise ValueError(f"{VLLM.label} has no block-sparse layer")
        self.layer_name, self.kv_cache_dtype = prefix, config.cache_config.cache_dtype
        self.attn_backend, self.num_heads, self._layer = backend, layer.heads, layer
        impl_class = _implementation(backend, layer, self.kv_cache_dtype)
        # vLLM's configuration turns some names of backends into a choice of decode kernel.
        named = VLLM.module("config").AttentionConfig(backend=config.attention_config.backend)
        decode = named.minimax_m3_msa_decode_backend
        config.attention_config.minimax_m3_msa_decode_backend = decode
        self.impl = impl_class(
            *(layer.heads, layer.head_size, scale, layer.kv_heads, self.kv_cache_dtype),
            topk_blocks=layer.topk,
            sparse_block_size=layer.topk_block,
            msa_decode_backend=decode,
        )
        if hasattr(self.impl, "use_cutlass_decode") and decode != "triton":
            raise ValueError("the CUTLASS decode needs the fp8 query of the model's own layer")
        is_amd = VLLM.module("platforms").current_platform.is_rocm()
        self.topk_indices_buffer = lists.transpose(0, 1) if is_amd else lists
        self.kv_cache = torch.tensor([])
        self._k_scale, self._v_scale = torch.ones(2, dtype=torch.float32)
        config.compilation_config.static_forward_context[prefix] = self

    def process_weights_after_loading(self) -> None:
        pass

    def get_kv_cache_spec(self, config: Any) -> Any:
        interface, layer = VLLM.module("v1.kv_cache_interface"), self._layer
        return interface.AttentionSpec(
            block_size=layer.page_size,
            num_kv_heads=layer.kv_heads,
            head_size=layer.head_size,
            head_size_v=layer.head_size,
            dtype=torch.uint8 if layer.quantized else getattr(torch, layer.dtype),
            kv_quant_mode=interface.get_kv_quant_mode(self.kv_cache_dtype),
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = self._layer.head_size
        slots = VLLM.module("forward_context").get_forward_context().slot_mapping[self.layer_name]
        VLLM.module("_custom_ops").reshape_and_cache_flash(
            *(x.unflatten(1, (-1, size)) for x in (key, value)),
            *self.kv_cache.transpose(1, 2).split(size, -1),
            *(slots, self.kv_cache_dtype, self._k_scale, self._v_scale),
        )
        query = query.contiguous()  # The model's layer writes Q to a tensor of its own.
        return self.impl.forward(self, query, self.kv_cache, torch.empty_like(query))


def _implementation(backend: Any, layer: Case, cache_dtype: str) -> Any:
    """Return the class that the model picks. It asks no registry, and may pick another backend."""
    chosen, impl_class = VLLM.module(_HOME).select_main_backend_and_impl_cls(
        topk_blocks=layer.topk, kv_cache_dtype=cache_dtype, num_kv_heads=layer.kv_heads
    )
    parts = "get_builder_cls", "get_impl_cls"
    if any(getattr(chosen, part)() is not getattr(backend, part)() for part in parts):
        raise ValueError(
            f"only MiniMax M3's sparse layer is driven, and it picks {chosen.__name__}"
        )
    checks = {
        "head_size": backend.supports_head_size(layer.head_size),
        "dtype": backend.supports_dtype(getattr(torch, layer.dtype)),
        "kv_cache_dtype": not layer.quantized or backend.supports_kv_cache_dtype(cache_dtype),
        "block_size": backend.supports_block_size(layer.page_size) and layer.topk_block == BLOCK,
    }
    if lacking := [name for name, is_supported in checks.items() if not is_supported]:
        raise ValueError(f"{lacking[0]} not supported")
    return impl_class
