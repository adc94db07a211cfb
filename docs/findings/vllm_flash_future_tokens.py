"""On a Hopper GPU, a prefill past a sliding window reads the tokens after each query.

FLASH_ATTN makes this call for Phi-3 mini 4k, which has heads of 96 and a window of 2,047. Only one
token's value is not zero, so no query before that token may have an output other than zero.

Run it on a Hopper GPU where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

import sys

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

HEADS, SIZE, WINDOW, BLOCK, TOKENS, MARKED = 32, 96, 2047, 16, 3072, 3000
torch.set_default_device("cuda")

query, key, value = torch.zeros(3, TOKENS, HEADS, SIZE, dtype=torch.bfloat16)
value[MARKED] = 1
output = flash_attn_varlen_func(
    query,
    key.view(-1, BLOCK, HEADS, SIZE),
    value.view(-1, BLOCK, HEADS, SIZE),
    max_seqlen_q=TOKENS,
    cu_seqlens_q=torch.tensor([0, TOKENS], dtype=torch.int32),
    max_seqlen_k=TOKENS,
    seqused_k=torch.tensor([TOKENS], dtype=torch.int32),
    block_table=torch.arange(TOKENS // BLOCK, dtype=torch.int32)[None],
    causal=True,
    window_size=[WINDOW - 1, 0],
    fa_version=3,
)
early = int(output[:MARKED].flatten(1).any(1).sum())
print(f"{early} queries before token {MARKED} read it")
sys.exit(early > 0)
