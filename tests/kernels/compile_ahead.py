"""Compile the kernels for a chip that is not here: python compile_ahead.py ARCH SHARED_BYTES."""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvgate.kernels import attention, cache_write, device, plan

arch, shared = map(int, sys.argv[1:])
driver = mock.Mock(
    get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", arch, 32)
)
triton.runtime.driver.set_active(driver)
chip = device.Chip(132, shared, device.INTERPRETER.fp8 if arch >= 90 else frozenset())
attention.chip_of = cache_write.chip_of = plan.chip_of = lambda _: chip
launch = triton.JITFunction.run


def compile_only(self, *args, warmup, **kwargs):
    kernel = launch(self, *args, warmup=True, **kwargs)
    assert kernel.metadata.shared <= shared, f"{kernel.name} needs {kernel.metadata.shared} bytes"
    print(kernel.name)


triton.JITFunction.run = compile_only
one, ints = torch.ones(()), torch.zeros(3, dtype=torch.int32)
for size, dtype, options in [
    (256, torch.bfloat16, {}),
    (80, torch.float8_e4m3fn, {"window": 9, "softcap": 3.0, "sinks": torch.ones(4)}),
]:
    query, cache = (
        torch.empty(99, 4, size, dtype=torch.bfloat16),
        torch.empty(2, 544, 4, size, dtype=dtype),
    )
    table = ints.expand(2, 3)
    attention.paged_attention(query, cache, cache, table, ints, ints[:2], k_scale=one, **options)
    cache_write.write_cache(query, query, cache, cache, ints.long(), one, one)
