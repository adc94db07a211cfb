"""ROCM_ATTN with --kv-cache-dtype fp8_e5m2 writes e4m3 codes, and reads them as e5m2.

Unless a block has 16 or 32 tokens, `triton_reshape_and_cache_flash` does the write, and it views
every fp8 cache as the platform's e4m3. Hybrid models, such as Qwen3.5, always have such blocks.

Run it where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

import sys
from types import SimpleNamespace

import torch
from vllm.v1.attention.backends.rocm_attn import RocmAttentionImpl, RocmAttentionMetadata

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
SIZE, BLOCK, VALUE = 128, 544, 3.0


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


impl = RocmAttentionImpl(1, SIZE, 1.0, 1, None, None, "fp8_e5m2")
layer = SimpleNamespace(_k_scale=torch.tensor(1.0), _v_scale=torch.tensor(1.0))
cache = torch.zeros(2, 2, BLOCK, SIZE, dtype=torch.uint8).transpose(0, 1)
zeros = torch.zeros(1, 1, SIZE, dtype=torch.bfloat16)
slots = torch.tensor([BLOCK])
metadata = RocmAttentionMetadata(1, 1, ints([0, 1]), 1, ints([1]), ints([[1] * 8]), slots)

impl.do_kv_cache_update(layer, zeros, zeros + VALUE, cache, slots)
output = impl.forward(layer, zeros, zeros, zeros + VALUE, cache, metadata, torch.empty_like(zeros))
got = output[0, 0, 0].item()

print(f"attention over one token whose value is {VALUE} gives {got}")
sys.exit(0 if got == VALUE else 1)
