"""With the Triton backend, a prefill raises in a layer that shares another layer's fp8 cache.

Gemma 3n and Gemma 4 pass such layers no K and V. `forward_extend` takes them from the cache, still
in fp8 and unscaled, and the kernel cannot multiply those by a bf16 query.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

import torch
from setup_sglang import SIZE, Server, rows
from sglang.srt.layers.radix_attention import RadixAttention

layer = RadixAttention(1, SIZE, 1.0, 1, 0)
server = Server("triton", dtype=torch.float8_e4m3fn)
batch, zeros = server.schedule(0, 4), rows([0] * 4)
right = server.attend(layer, batch, zeros, zeros, rows([1, 3, 5, 7]))
print(f"the layer that owns the cache gets {right}")
got = server.attend(layer, batch, zeros, None, None)
print(f"the layer that shares it gets {got}")
sys.exit(0 if torch.allclose(torch.tensor(got), torch.tensor(right), rtol=0.1) else 1)
