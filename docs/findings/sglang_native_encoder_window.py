"""The torch_native backend drops the sliding window of an encoder layer, as in EmbeddingGemma 2.

`forward_extend` passes the window on only if the layer is causal.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

WINDOW = 4
kind = AttentionType.ENCODER_ONLY
layer = RadixAttention(1, SIZE, 1.0, 1, 0, sliding_window_size=WINDOW - 1, attn_type=kind)
# Only the last token has a value, and it is far outside the first token's window.
got = Server("torch_native", window=WINDOW - 1).average(layer, [0] * 15 + [16])[0]

print(f"the first token gets {got}; 0.0 is right")
sys.exit(0 if abs(got) < 0.01 else 1)
