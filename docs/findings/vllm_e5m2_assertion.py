"""TRITON_ATTN accepts --kv-cache-dtype fp8_e5m2, and then every forward pass raises.

`Attention.__init__` prepares to quantise the query for any dtype that starts with "fp8", and
`Attention.forward` asserts that it is e4m3.

Run it where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

import torch
from vllm.config import CacheConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_default_dtype(torch.bfloat16)

assert TritonAttentionBackend.supports_kv_cache_dtype("fp8_e5m2")
cache = CacheConfig(cache_dtype="fp8_e5m2")
config = VllmConfig(cache_config=cache, device_config=DeviceConfig(DEVICE))
with set_current_vllm_config(config):
    layer = Attention(1, 128, 1.0, cache_config=cache, attn_backend=TritonAttentionBackend)
rows = torch.zeros(1, 128, device=DEVICE)
with set_forward_context(None, config):  # as in a server's first, profiling, pass
    layer.to(DEVICE)(rows, rows, rows)
print("the layer runs")
