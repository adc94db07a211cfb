"""One small kernel that shows whether the corrections took hold on this version of Triton."""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kvgate.core.errors import Violation

_EXPECTED = {
    "bf16 arithmetic": 2.25,
    "bf16 rounding": 1.0078125,
    "bf16 dot": 36.0,
    "fp8 rounding": 2.0,
    "fp8 saturation": 448.0,
    "maximum with NaN": 1.0,
    "loop variables": -(2.0**31),
    "annotated arguments": 2.0**32,
    "elementwise min": 15.0,
    "libdevice": torch.tensor(math.tanh(1.5)).item(),
}


@triton.jit
def _probe(out, x_ptr, steps, wide: tl.int64):
    lane = tl.arange(0, 16)
    x = tl.load(x_ptr + lane[:, None] * 0 + lane[None, :])
    one = tl.full([], 1.0, tl.float32)
    tl.store(out + 0, tl.max(x * x))
    tl.store(out + 1, (one * 1.006).to(tl.bfloat16))
    tl.store(out + 2, tl.max(tl.dot(x, x)))
    tl.store(out + 3, (one * 1.97).to(tl.float8e4nv).to(tl.float32))
    tl.store(out + 4, (one * 500).to(tl.float8e4nv).to(tl.float32))
    tl.store(out + 5, tl.maximum(one * float("nan"), one))
    for step in range(steps):
        tl.store(out + 6, step * 2**30)
    tl.store(out + 7, wide * wide)
    tl.store(out + 8, tl.sum(min(lane, 1)))
    tl.store(out + 9, libdevice.tanh(one * 1.5))


def failures() -> list[str]:
    out, x = torch.zeros(len(_EXPECTED)), torch.full((16,), 1.5, dtype=torch.bfloat16)
    _probe[(1,)](out, x, 3, 2**16)
    wrong = [
        name
        for (name, expected), got in zip(_EXPECTED.items(), out.tolist(), strict=True)
        if not math.isclose(got, expected, rel_tol=1e-6)
    ]
    try:
        _probe[(1,)](out, x[:15].clone(), 3, 2**16)
    except Violation:
        return wrong
    return [*wrong, "sanitizer"]
