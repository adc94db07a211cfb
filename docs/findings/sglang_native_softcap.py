"""The torch_native backend ignores a layer's `logit_cap`, which Gemma 2 and Grok set.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys

import torch
from setup_sglang import SIZE, Server, rows
from sglang.srt.layers.radix_attention import RadixAttention

layer = RadixAttention(1, SIZE, 1 / SIZE, 1, 0, logit_cap=50.0)
server = Server("torch_native")
scores = [150, 200]
got = server.attend(layer, server.schedule(0, 2), rows([1, 1]), rows(scores), rows([1, 0]))[-1]
right = (50 * torch.tanh(torch.tensor(scores) / 50)).softmax(0)[0].item()

print(f"with scores of {scores} and a cap of 50, the first key weighs {got:.3f}")
print(f"{right:.3f} is right")
sys.exit(0 if abs(got - right) < 0.01 else 1)
