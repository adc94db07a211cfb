"""Compute with bf16 and fp8 values. The stock interpreter uses their bits and misrounds casts."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

Handle = stock.TensorHandle

# The formats that numpy lacks, by Triton's names. Handles hold them as unsigned integers.
EMULATED = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_FP8_VALUES = {
    name: torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
    for name, dtype in EMULATED.items()
    if dtype.itemsize == 1
}


def decode(x: Any) -> np.ndarray:
    """Return a handle's values, in a dtype that numpy can compute with."""
    name = x.dtype.scalar.name
    if name == "bf16":
        return (x.data.astype(np.uint32) << 16).view(np.float32)
    return _FP8_VALUES[name][x.data] if name in _FP8_VALUES else x.data


def encode(values: np.ndarray, dtype: Any) -> Any:
    """Round to nearest even. As on a GPU, fp8 saturates."""
    dtype = dtype.scalar
    if dtype.name not in EMULATED:
        return Handle(values.astype(stock._get_np_dtype(dtype)), dtype)
    target, x = EMULATED[dtype.name], torch.from_numpy(np.array(values, dtype=np.float32))
    if target.itemsize == 2:
        return Handle(x.to(target).view(torch.uint16).numpy(), dtype)
    largest = torch.finfo(target).max
    return Handle(x.clamp(-largest, largest).to(target).view(torch.uint8).numpy(), dtype)


def install() -> None:
    builder = stock.InterpreterBuilder
    binary, unary, convert = builder.binary_op, builder.unary_op, builder.create_fp_to_fp
    reduce, scan = stock.ReduceOps.apply_impl, stock.ScanOps.apply_impl
    update = builder.create_atomic_rmw

    def binary_op(self: Any, a: Any, b: Any, op: Callable[..., np.ndarray]) -> Any:
        if a.dtype.scalar.name in EMULATED:
            values = op(decode(a), decode(b))
            return Handle(values, tl.int1) if values.dtype == bool else encode(values, a.dtype)
        if a.data.dtype == bool and op in (np.add, np.subtract):  # one bit wraps around
            op = np.logical_xor
        result = binary(self, a, b, op)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    def unary_op(self: Any, x: Any, op: Callable[..., np.ndarray]) -> Any:
        emulated = x.dtype.scalar.name in EMULATED
        return encode(op(decode(x)), x.dtype) if emulated else unary(self, x, op)

    def fp_to_fp(self: Any, x: Any, dtype: Any, rounding: Any) -> Any:
        if rounding == stock._ir.ROUNDING_MODE.RTZ:
            return convert(self, x, dtype, rounding)
        return encode(decode(x), dtype)

    def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
        return encode(decode(x).astype(np.float64) * decode(y) + decode(z), z.dtype)

    def high_product(_: Any, a: Any, b: Any) -> Any:
        """Return the upper half of the product of two operands, which are read as unsigned."""
        words, bits = f"u{a.data.itemsize}", 8 * a.data.itemsize
        product = a.data.view(words).astype(object) * b.data.view(words).astype(object)
        return Handle((product >> bits).astype(words).view(a.data.dtype), a.dtype.scalar)

    def all_ones(_: Any, dtype: Any) -> Any:
        return Handle(~np.zeros(1, stock._get_np_dtype(dtype)), dtype.scalar)

    def dot(_: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
        wide = np.promote_types(total.data.dtype, np.float32 if total.dtype.is_floating() else "i4")
        product = decode(a).astype(wide, copy=False) @ decode(b).astype(wide, copy=False)
        return encode(product + decode(total), total.dtype)

    def clamp(self: Any, x: Any, low: Any, high: Any, nans: Any) -> Any:
        keeps_nan = nans == stock._ir.PROPAGATE_NAN.ALL
        above, below = (np.maximum, np.minimum) if keeps_nan else (np.fmax, np.fmin)
        return binary_op(self, binary_op(self, x, low, above), high, below)

    def apply_reduction(self: Any, inputs: Any) -> Any:
        x = inputs[0]
        # Only Triton's built-in reductions go to numpy, and so need decoded values.
        if x.dtype.name not in EMULATED or self.combine_fn.fn.__module__ != tl.standard.__name__:
            return reduce(self, inputs)
        results = reduce(self, (self.to_tensor(decode(x.handle), tl.float32), *inputs[1:]))
        result, *indices = results if isinstance(results, list | tuple) else [results]
        dtype = result.type.with_element_ty(x.dtype) if result.type.is_block() else x.dtype
        return tl.tensor(encode(result.handle.data, x.dtype), dtype), *indices

    def apply_scan(self: Any, inputs: Any) -> Any:
        """Decode the input of a sum or a product. No other scan goes to numpy."""
        x, plain = inputs[0], (tl.standard._sum_combine, tl.standard._prod_combine)
        if x.dtype.name not in EMULATED or all(self.combine_fn is not each for each in plain):
            return scan(self, inputs)
        (result,) = scan(self, (self.to_tensor(decode(x.handle), tl.float32),))
        return [tl.tensor(encode(result.handle.data, x.dtype), x.type)]

    def atomic(self: Any, op: Any, at: Any, x: Any, mask: Any, *ordering: Any) -> Any:
        if x.dtype.is_floating() and op != stock._ir.ATOMIC_OP.FADD:  # so it acts on the bits
            words = Handle(x.data.view(f"u{x.data.itemsize}"), x.dtype)
            old = update(self, op, at, words, mask, *ordering).data
            return Handle(old.view(x.data.dtype), x.dtype)
        if x.dtype.name not in EMULATED:
            return update(self, op, at, x, mask, *ordering)
        # Lanes may share an address, so they take turns.
        old = np.zeros_like(x.data)
        for lane in map(tuple, np.argwhere(np.broadcast_to(mask.data, old.shape))):
            cell = ctypes.c_uint16.from_address(int(at.data[lane]))
            old[lane] = cell.value
            both = decode(Handle(np.array([old[lane], x.data[lane]]), x.dtype))
            cell.value = int(encode(both.sum(keepdims=True), x.dtype).data[0])
        return Handle(old, x.dtype)

    builder.create_atomic_rmw, stock.ScanOps.apply_impl = atomic, apply_scan
    builder.binary_op, builder.unary_op, builder.create_fp_to_fp = binary_op, unary_op, fp_to_fp
    builder.create_fma, builder.create_dot, builder.create_clampf = fma, dot, clamp
    builder.create_umulhi, builder.get_all_ones_value = high_product, all_ones
    builder.cast_impl = lambda _, x, dtype: encode(decode(x), dtype)
    builder.get_bf16 = lambda _, value: encode(np.array([value]), tl.bfloat16)
    builder.create_minnumf = lambda self, a, b: binary_op(self, a, b, np.fmin)
    builder.create_maxnumf = lambda self, a, b: binary_op(self, a, b, np.fmax)
    stock.ReduceOps.apply_impl = apply_reduction
