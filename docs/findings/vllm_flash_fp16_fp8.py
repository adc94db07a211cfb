"""On a Hopper GPU, FLASH_ATTN raises for an fp16 model with --kv-cache-dtype fp8.

FlashAttention 3 gives only bf16 from fp8 inputs. The backend accepts the pair all the same, and
the layer allocates its output in the model's dtype.

Run it on a Hopper GPU where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

import torch
from vllm.config import CacheConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionMetadata

SIZE, BLOCK = 128, 16
torch.set_default_dtype(torch.float16)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


cache = CacheConfig(cache_dtype="fp8")
config = VllmConfig(cache_config=cache, device_config=DeviceConfig("cuda"))
with set_current_vllm_config(config):
    layer = Attention(1, SIZE, 1.0, cache_config=cache, prefix="attn").cuda()
assert layer.attn_backend is FlashAttentionBackend
layer.kv_cache = torch.zeros(2, 1, BLOCK, 2 * SIZE, dtype=torch.uint8, device="cuda")
step = FlashAttentionMetadata(1, 1, ints([0, 1]), 1, ints([1]), ints([[1]]), ints([BLOCK]).long())
with set_forward_context({"attn": step}, config):
    layer(*torch.zeros(3, 1, SIZE, device="cuda"))
print("the layer runs")
