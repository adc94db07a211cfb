"""With the Triton backend, Llama 4's chunked layers read other requests' keys and values.

Those layers are stored in the sliding-window pool, and written at that pool's slots. They have no
`sliding_window_size`, so they are read at the full pool's slots. The two agree only at first.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server
from sglang.srt.layers.radix_attention import RadixAttention

layer = RadixAttention(1, SIZE, 1.0, 1, 0, use_irope=True)
server = Server("triton", chunk=4, window_pool=True)
server.serve_two_requests(layer)
# A third request, whose values are all 1, is prefilled and then decoded.
server.average(layer, [1, 1])
(got,) = server.average(layer, [1], prefix=2)

slots = server.slots(2)
local = server.allocator.full_to_swa_index_mapping[slots]
print(f"its prompt has full slots {slots.tolist()} and local slots {local.tolist()}")
print(f"a request whose values are all 1 gets {got}; 1.0 is right")
sys.exit(0 if abs(got - 1) < 0.01 else 1)
