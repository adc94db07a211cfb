"""Every operation of triton.language, on every dtype.

`python -m tests.interpreter.operations FILE.npz` records what a GPU gives. An operation that does
not compile for a dtype has no record. `on_a_gpu.npz` is from Hopper GPUs, with Triton 3.6.
"""

import linecache
import multiprocessing
import sys
import zlib
from functools import cache

import numpy as np
import torch

FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = ("float8_e4m3fn", "float8_e5m2")
INTS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool")
DTYPES = (*FLOATS, *FP8, *INTS)
KEPT = 32  # elements of each result

# x, y and z are [4, 8]. Of floats, x's last row has NaN and infinities. y has no zero, and z holds
# 0 to 6. `a` and `b` are [32, 32]. `at` points to a copy of y, which `held(at)` reads back.
_UNARY = "abs ceil cos erf exp exp2 floor log log2 rsqrt sigmoid sin sqrt sqrt_rn zeros_like ravel"
_BINARY = "add sub mul div_rn fdiv umulhi maximum minimum interleave join"
_REDUCTIONS = "sum xor_sum reduce_or cumsum cumprod sort flip argmax argmin"
_ATOMICS = "add and or xor max min xchg"
_CASTS = "float16 bfloat16 float32 float64 float8e4nv float8e5 int1"
_LIBDEVICE = """abs acos asin atan ceil cos cosh erf erfc exp exp2 expm1 floor isinf isnan log log10
log1p log2 nearbyint rint round rsqrt signbit sin sinh sqrt tan tanh trunc fast_expf fast_logf
llrint"""
OPERATIONS = [
    *(f"x {sign} y" for sign in "+ - * / // % & | ^ < <= > >= == !=".split()),  # noqa: SIM905
    *("x << z", "x >> z", "-x", "~x", "x + 1", "x * 0.3", "3 - x", "x > 0 and y > 0", "not x > 0"),
    *(f"tl.{name}(x)" for name in _UNARY.split()),
    *(f"tl.{name}(x, y)" for name in _BINARY.split()),
    *(f"tl.{name}(y, 1)" for name in _REDUCTIONS.split()),
    *(f"tl.{name}(x, 1)" for name in ("max", "min", "sum")),
    *(f"tl.{name}(y, 1, return_indices=True)[0]" for name in ("max", "min")),
    *(f"held(at, tl.atomic_{name}(at, z))" for name in _ATOMICS.split()),
    *(f"x.to(tl.{name})" for name in _CASTS.split()),
    *(f"tl.abs(y).to(tl.{name})" for name in ("int8", "uint8", "int32", "int64")),
    *(f"libdevice.{name}(y)" for name in _LIBDEVICE.split()),
    *(f"libdevice.{name}(x, y)" for name in ("pow", "div_rn", "fast_dividef", "fmod", "copysign")),
    *(f"tl.{name}(7, index)" for name in ("rand", "randn", "randint")),
    *(f"tl.{name}(7, index)[3]" for name in ("rand4x", "randn4x", "randint4x")),
    "tl.multiple_of(z, [1, 1])",
    "libdevice.fma(x, y, z)",
    "libdevice.atan2(y, z)",
    "tl.atomic_add(at, z)",
    "held(at, tl.atomic_add(at, z, mask=index % 2 == 0))",
    "held(at, tl.atomic_add(at - index % 2, z))",
    "held(at, tl.atomic_cas(at, y, z))",
    "tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)",
    "tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)",
    "tl.clamp(x, -1.0, 2.0)",
    "tl.fma(x, y, z)",
    "tl.cdiv(z, y)",
    "tl.where(z > 2, x, y)",
    "tl.where(index > 2, x, 0)",
    'tl.cast(y, tl.float16, fp_downcast_rounding="rtz")',
    'tl.cast(y, tl.bfloat16, fp_downcast_rounding="rtz")',
    'tl.cast(y, tl.float8e5, fp_downcast_rounding="rtz")',
    "y.to(tl.core.get_int_dtype(y.dtype.primitive_bitwidth, True), bitcast=True)",
    "tl.full([4, 8], 3, x.dtype)",
    "tl.full([4, 8], 1.3, x.dtype)",
    "tl.zeros([4, 8], x.dtype)",
    "tl.load(at, index < 5, other=2)",
    "tl.softmax(y)",
    "tl.philox(7, index, index, index, index)[0]",
    "tl.uint_to_uniform_float(tl.randint(7, index))",
    "tl.pair_uniform_to_normal(tl.rand(7, index), tl.rand(8, index))[0]",
    "tl.sum(y)",
    "tl.sum(y, 0, keep_dims=True)",
    "tl.cumsum(y, 1, reverse=True)",
    "tl.reduce(y, 1, larger)",
    "tl.reduce((y, z), 1, both)[0]",
    "tl.associative_scan(y, 1, larger)",
    "tl.map_elementwise(larger, y, z)",
    "tl.topk(y, 4)",
    "tl.bitonic_merge(tl.sort(y), descending=True)",
    "tl.gather(x, index % 3, 1)",
    "tl.histogram(tl.ravel(z), 8)",
    "tl.sum(tl.cat(tl.ravel(z), tl.ravel(z), can_reorder=True).to(tl.float32))",
    "tl.split(tl.reshape(x, [4, 4, 2]))[1]",
    "tl.trans(x)",
    "tl.permute(x, (1, 0))",
    "tl.broadcast_to(tl.expand_dims(x, 2), [4, 8, 2])",
    "tl.broadcast(x[:, :, None], y[:, None, :])[1]",
    "tl.swizzle2d(index // 8, index % 8, 4, 8, 2)[0]",
    "tl.arange(4, 12) + tl.program_id(0) + tl.num_programs(0)",
    "tl.dot(a, b)",
    "tl.dot(a, b, out_dtype=tl.float16)",
    "tl.dot(a, tl.trans(b), tl.dot(b, a))",
    "waited(x)",
]

_SOURCE = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def larger(a, b):
    return tl.where(a > b, a, b)

@triton.jit
def both(a, i, b, j):
    return larger(a, b), larger(i, j)

@triton.jit
def held(at, ignored):
    tl.debug_barrier()
    return tl.load(at, volatile=True)

@triton.jit
def waited(x):
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    return x

@triton.jit
def kernel(out, xs, ys, zs, copy):
    index = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    x, y, z, at = tl.load(xs + index), tl.load(ys + index), tl.load(zs + index), copy + index
    lane = tl.arange(0, 32)
    a = tl.load(zs + (lane[:, None] * 3 + lane[None, :]) % 32)
    b = tl.load(zs + (lane[:, None] + lane[None, :] * 5) % 32)
    result = {}
    tl.store(out, result.dtype.primitive_bitwidth + 100 * result.dtype.is_floating())
    if result.dtype.is_fp8():
        result = result.to(tl.float16)
    if len(result.shape) == 0:
        tl.store(out + 1, result.to(tl.float64))
    else:
        place = tl.arange(0, result.numel)
        tl.store(out + 1 + place, tl.reshape(result, [result.numel]).to(tl.float64), place < 32)
"""


def inputs(dtype):
    steps = torch.arange(KEPT, dtype=torch.float64)
    x, y, z = (steps * 7 % 32 - 13) * 0.37, (steps * 11 % 32 - 9.5) * 0.25, steps * 5 % 7
    if dtype in INTS:
        x, y = (x * 17).long(), (y * 8).long()
    else:
        x[[0, 1, 2, 25, 26, 28]] = x.new_tensor([1.5, 1.5, 300, torch.nan, torch.inf, -torch.inf])
        y[4:8] += 2.0**-10
    if dtype == "float8_e4m3fn":  # which has no infinity
        x[x.isinf()] = torch.nan
    tensors = [each.to(getattr(torch, dtype)) for each in (x, y, z)]
    return [*tensors, tensors[1].clone()]


@cache
def kernel_for(operation):
    source, name = _SOURCE.format(operation), f"operation_{zlib.crc32(operation.encode())}.py"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it
    exec(compile(source, name, "exec"), names := {"__name__": "operation"})
    return names["kernel"]


def result_of(operation, dtype, device):
    """The result's width in bits, plus 100 for a float, and then its first elements."""
    out = torch.zeros(1 + KEPT, dtype=torch.float64, device=device)
    kernel_for(operation)[(1,)](out, *(x.to(device) for x in inputs(dtype)))
    return out.cpu().numpy()


def _on_the_gpu(operation):
    from triton import TritonError

    rows = np.full((len(DTYPES), 1 + KEPT), np.nan)
    for row, dtype in zip(rows, DTYPES, strict=True):
        try:
            row[:] = result_of(operation, dtype, "cuda")
        except (TritonError, RuntimeError, TypeError):
            continue
    return rows


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool() as pool:
        jobs = {name: pool.apply_async(_on_the_gpu, [name]) for name in OPERATIONS}
        results = {}
        for name, job in jobs.items():
            try:
                results[name] = job.get(60)
            except multiprocessing.TimeoutError:
                print(f"the compiler crashed on {name}")
    np.savez_compressed(sys.argv[1], operations=[*results], results=[*results.values()])
