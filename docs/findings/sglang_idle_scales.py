"""With the Triton backend, a checkpoint's fp8 KV scales are applied to a bf16 cache.

The pool divides by the scales only if it must cast, and the kernels always multiply by them. To
see it in a server, give a checkpoint that has `k_scale` and `v_scale` `--kv-cache-dtype bf16`.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

from setup_sglang import SIZE, Server, load_scales
from sglang.srt.layers.radix_attention import RadixAttention

layer = RadixAttention(1, SIZE, 1.0, 1, 0)
load_scales(layer, k_scale=0.03125, v_scale=0.03125)
server = Server("triton")
server.average(layer, [1, 1, 1])
(got,) = server.average(layer, [1], prefix=3)

print(f"a decode over values that are all 1 gets {got}; 1.0 is right")
sys.exit(0 if abs(got - 1) < 0.01 else 1)
