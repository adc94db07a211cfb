"""The flex_attention backend ignores a layer's sliding window, such as Gemma 3's.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import RadixAttention

WINDOW = 4
layer = RadixAttention(1, SIZE, 1.0, 1, 0, sliding_window_size=WINDOW - 1)
# Only the first token has a value, and it is far outside the last token's window.
got = Server("flex_attention", window=WINDOW - 1).average(layer, [16] + [0] * 15)[-1]

print(f"the last token gets {got}; 0.0 is right")
sys.exit(0 if abs(got) < 0.01 else 1)
