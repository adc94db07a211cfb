"""With a scale for each token and fp16, TRITON_ATTN loses the keys that have small weights.

`kernel_unified_attention` multiplies each weight by its token's V scale, about |V| / 448, and
rounds that to fp16. Below 3e-8 it is zero, though the weight still counts in the softmax's sum.
Behind an attention sink, most of a long context has such weights.

Run it where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

import sys
from types import SimpleNamespace

import torch
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl, TritonAttentionMetadata

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
SIZE, BLOCK, KEYS, VALUE = 128, 16, 8192, 0.25


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


impl = TritonAttentionImpl(1, SIZE, 1 / SIZE, 1, None, None, "fp8_per_token_head")
cache = torch.zeros(1 + KEYS // BLOCK, 1, BLOCK, 2 * (SIZE + 4), dtype=torch.uint8)
query = torch.ones(1, 1, SIZE, dtype=torch.float16)
key = torch.zeros(KEYS, 1, SIZE, dtype=torch.float16)
key[0] = 10  # the first key scores 10 above the others
value = torch.full_like(key, VALUE)
slots, table = BLOCK + torch.arange(KEYS), ints([range(1, len(cache))])
unsplit = [None] * 5  # as for a prefill, or a large batch
metadata = TritonAttentionMetadata(
    1, 1, ints([0, 1]), KEYS, ints([KEYS]), table, slots, *unsplit, causal=True
)

impl.do_kv_cache_update(SimpleNamespace(), key, value, cache, slots)
output = impl.forward(SimpleNamespace(), query, key, value, cache, metadata, query.clone())
got = output[0, 0, 0].item()

print(f"attention over {KEYS} tokens whose values are all {VALUE} gives {got:.3f}")
sys.exit(0 if abs(got - VALUE) < 0.01 else 1)
