"""With the torch_native backend, sliding-window layers read other requests' keys and values.

It writes at the sliding-window pool's slots, and reads that pool at the full pool's slots from
`req_to_token`. The two agree only at first.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import RadixAttention

layer = RadixAttention(1, SIZE, 1.0, 1, 0, sliding_window_size=3)
server = Server("torch_native", window=3, window_pool=True)
server.serve_two_requests(layer)
# A third request, whose values are all 1, is prefilled and then decoded.
server.average(layer, [1, 1])
(got,) = server.average(layer, [1], prefix=2)

slots = server.slots(2)
local = server.allocator.full_to_swa_index_mapping[slots]
print(f"its prompt has full slots {slots.tolist()} and local slots {local.tolist()}")
print(f"a request whose values are all 1 gets {got}; 1.0 is right")
sys.exit(0 if abs(got - 1) < 0.01 else 1)
