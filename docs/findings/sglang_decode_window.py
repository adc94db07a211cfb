"""With the Triton backend, a decode attends to one key fewer than its sliding window.

Gemma and gpt-oss pass a window of W as W - 1, which a prefill takes as the keys before the query.
`update_sliding_window_buffer` lists W - 1 keys for a decode too, but its own is among them.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import RadixAttention

WINDOW = 128  # gpt-oss's
layer = RadixAttention(1, SIZE, 1.0, 1, 0, sliding_window_size=WINDOW - 1)
# Only the oldest key in the last token's window has a value.
values = [WINDOW] + [0] * (WINDOW - 1)

prefilled = Server("triton", window=WINDOW - 1).average(layer, values)[-1]

server = Server("triton", window=WINDOW - 1)
server.average(layer, values[:-1])
(decoded,) = server.average(layer, values[-1:], prefix=WINDOW - 1)

print(f"token {WINDOW - 1}: {decoded} when decoded, {prefilled} when prefilled; 1.0 is right")
sys.exit(0 if abs(decoded - 1) < 0.01 else 1)
