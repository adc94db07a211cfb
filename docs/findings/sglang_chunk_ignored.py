"""The Triton backend ignores Llama 4's chunked attention, and attends to the whole context.

It reads neither the layer's `use_irope` nor the runner's `attention_chunk_size`.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import RadixAttention

CHUNK = 8  # 8,192 in Llama 4
layer = RadixAttention(1, SIZE, 1.0, 1, 0, use_irope=True)
# The last token begins the second chunk, so it sees only itself.
got = Server("triton", chunk=CHUNK).average(layer, [0] * CHUNK + [9])[-1]

print(f"the first token of the second chunk gets {got}; 9.0 is right")
sys.exit(0 if abs(got - 9) < 0.1 else 1)
