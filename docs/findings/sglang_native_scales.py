"""The torch_native backend ignores a checkpoint's fp8 KV scales.

It neither divides by them when it writes nor multiplies when it reads. The two cancel, but values
that only their scale brings within fp8's range are lost.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

import torch
from setup_sglang import SIZE, Server, load_scales
from sglang.srt.layers.radix_attention import RadixAttention

VALUE = 2**-11  # too small for e4m3, but 32 once it is divided by its scale
layer = RadixAttention(1, SIZE, 1.0, 1, 0)
load_scales(layer, k_scale=1.0, v_scale=2**-16)
got = Server("torch_native", dtype=torch.float8_e4m3fn).average(layer, [VALUE, VALUE])[-1]

print(f"attention over values that are all {VALUE} gets {got}")
sys.exit(0 if abs(got / VALUE - 1) < 0.01 else 1)
