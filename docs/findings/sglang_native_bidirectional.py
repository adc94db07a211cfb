"""The torch_native backend makes a bidirectional layer, such as EmbeddingGemma's, causal.

`forward_extend` tests for `ENCODER_ONLY` and cross-attention, and not `DECODER_BIDIRECTIONAL`.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

layer = RadixAttention(1, SIZE, 1.0, 1, 0, attn_type=AttentionType.DECODER_BIDIRECTIONAL)
got = Server("torch_native").average(layer, [0, 2])[0]

print(f"the first of two tokens, with values 0 and 2, gets {got}; 1.0 is right")
sys.exit(0 if abs(got - 1) < 0.01 else 1)
