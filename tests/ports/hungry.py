import triton
import triton.language as tl

import kvgate


@triton.jit
def _product(x, ROWS: tl.constexpr):
    tile = tl.load(x + tl.arange(0, 16)[:, None] * ROWS + tl.arange(0, ROWS)[None, :])
    tl.store(x, tl.sum(tl.dot(tile, tl.trans(tile))))


@kvgate.gate(dtypes={"float16"})
def faulty(batch):
    _product[(1,)](batch.output, 4096)  # 128 KiB of shared memory
    _product[(1,)](batch.output, 24)  # not a power of two


@triton.jit
def _wide_product(x):
    inner = tl.arange(0, 16)
    left = tl.load(x + tl.arange(0, 512)[:, None] * 16 + inner[None, :])
    right = tl.load(x + inner[:, None] * 256 + tl.arange(0, 256)[None, :])
    tl.store(x, tl.sum(tl.dot(left, right)))


@kvgate.gate(dtypes={"float16"})
def wide_accumulator(batch):
    _wide_product[(1,)](batch.output, num_warps=8)  # 4 x 256 columns of tensor memory
