"""ROCM_ATTN, the default backend on most AMD GPUs, accepts a softcap and never applies it.

Gemma 2 caps its attention scores at 50. `RocmAttentionImpl` stores `logits_soft_cap`, and
`chunked_prefill_paged_decode` has no such parameter.

Run it where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

import sys
from types import SimpleNamespace

import torch
from vllm.v1.attention.backends.rocm_attn import RocmAttentionImpl, RocmAttentionMetadata

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
SIZE, BLOCK, CAP, SCORES = 256, 16, 50.0, [40.0, 42.0]


def rows(values):
    """A token for each value, with that value in every channel of its one head."""
    return torch.tensor(values, dtype=torch.bfloat16)[:, None, None].repeat(1, 1, SIZE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


impl = RocmAttentionImpl(1, SIZE, 1 / SIZE, 1, None, None, "auto", logits_soft_cap=CAP)
layer = SimpleNamespace(_k_scale=torch.tensor(1.0), _v_scale=torch.tensor(1.0))
cache = torch.zeros(2, 2, BLOCK, SIZE, dtype=torch.bfloat16).transpose(0, 1)
query, key, value = rows([1, 1]), rows(SCORES), rows([1, 0])
slots = BLOCK + torch.arange(2)
metadata = RocmAttentionMetadata(2, 2, ints([0, 2]), 2, ints([2]), ints([[1] * 8]), slots)

impl.do_kv_cache_update(layer, key, value, cache, slots)
output = impl.forward(layer, query, key, value, cache, metadata, torch.empty_like(query))
got, right = output[1, 0, 0], (CAP * torch.tanh(torch.tensor(SCORES) / CAP)).softmax(0)[0]

print(f"with scores of {SCORES} and a cap of {CAP}, the first key weighs {got:.3f}")
print(f"{right:.3f} is right")
sys.exit(0 if abs(got - right) < 0.01 else 1)
