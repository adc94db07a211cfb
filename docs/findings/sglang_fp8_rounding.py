"""The write to an fp8 cache rounds twice, so some values get the second-nearest code.

`MHATokenToKVPool.set_kv_buffer` divides by the scale in bf16, and then casts.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

import torch
from setup_sglang import SIZE, Server, load_scales, rows
from sglang.srt.layers.radix_attention import RadixAttention

SCALE = 0.037
layer = RadixAttention(1, SIZE, 1.0, 1, 0)
load_scales(layer, SCALE, SCALE)
server = Server("triton", dtype=torch.float8_e4m3fn)
values = [1 + n / 128 for n in range(128)]
server.average(layer, values)

stored = server.pool.get_value_buffer(0).float()[server.slots(128), 0, 0]
exact = rows(values)[:, 0].float() / SCALE
nearest = exact.to(torch.float8_e4m3fn).float()
wrong = (stored != nearest).nonzero()[:, 0].tolist()
for n in wrong:
    print(f"{exact[n]:.3f} is stored as {stored[n]:g}; {nearest[n]:g} is nearest")
print(f"{len(wrong)} of the 128 bf16 values from 1 to 2 are stored wrongly")
sys.exit(1 if wrong else 0)
