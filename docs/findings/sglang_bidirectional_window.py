"""The Triton backend drops the sliding window of a bidirectional layer, such as EmbeddingGemma's.

`forward_extend` passes the kernel a window of -1 for `DECODER_BIDIRECTIONAL`.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

WINDOW = 4
kind = AttentionType.DECODER_BIDIRECTIONAL
layer = RadixAttention(1, SIZE, 1.0, 1, 0, sliding_window_size=WINDOW - 1, attn_type=kind)
# Only the last token has a value, and it is far outside the first token's window.
got = Server("triton", window=WINDOW - 1).average(layer, [0] * 15 + [16])[0]

print(f"the first token gets {got}; 0.0 is right")
sys.exit(0 if abs(got) < 0.01 else 1)
