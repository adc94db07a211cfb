"""On a Hopper GPU, FLASH_ATTN, the default backend, raises for every model with ALiBi.

The layer falls back to FlashAttention 2, but its metadata builder does not ask about ALiBi, and
adds FlashAttention 3's scheduler metadata. BLOOM has such layers.

Run it on a Hopper GPU where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

from unittest.mock import Mock

import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec

SIZE, BLOCK, DTYPE = 64, 16, torch.bfloat16
torch.set_default_dtype(DTYPE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


config = VllmConfig(device_config=DeviceConfig("cuda"))
with set_current_vllm_config(config):
    options = {"alibi_slopes": [0.5], "prefix": "attn", "attn_backend": FlashAttentionBackend}
    layer = Attention(1, SIZE, 1.0, **options).cuda()
    layer.kv_cache = torch.zeros(2, 1, BLOCK, 2 * SIZE, device="cuda")
    config.model_config = Mock(rswa_window=None, is_mm_prefix_lm=False, is_diffusion=False)
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=SIZE, dtype=DTYPE)
    builder = FlashAttentionBackend.get_builder_cls()(spec, ["attn"], config, torch.device("cuda"))
    starts, slots = ints([0, 1]), ints([BLOCK]).long()
    step = CommonAttentionMetadata(starts, starts.cpu(), ints([1]), 1, 1, 1, 1, ints([[1]]), slots)
    with set_forward_context({"attn": builder.build(0, step)}, config):
        layer(*torch.zeros(3, 1, SIZE, device="cuda"))
print("the layer runs")
