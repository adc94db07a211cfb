"""Write values as Python source. Equal rows of a tensor, such as poison, are written once."""

import enum
import itertools
from typing import Any

import torch
from torch import Tensor

from kvgate.reference.cache import bits
from kvgate.reference.formats import RowFormat

MAX_ELEMENTS = 2**22

HELPER = '''
def tensor(dtype, shape, runs, strides=None):
    """Each run is (count, row): that many rows of the last dimension. One number fills a row."""
    width = shape[-1] if shape else 1
    rows = [torch.tensor(row, dtype=torch.float64).expand(count, width) for count, row in runs]
    values = torch.cat(rows or [torch.empty(0)]).reshape(shape).to(dtype)
    if strides is None:
        return values.to(device)
    size = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
    gaps = torch.full((size,), gap).to(dtype).to(device)
    return gaps.as_strided(shape, strides).copy_(values)
'''


class Unwritable(Exception):
    """A value cannot be written as source, or its source would be too long."""


def literal(value: Any, scope: str = "") -> str:
    """Return source that rebuilds a value. An enum is looked up in the module named `scope`."""
    if isinstance(value, Tensor):
        return _tensor(value)
    if isinstance(value, enum.Enum):
        return f"{scope}.{type(value).__name__}.{value.name}"
    if isinstance(value, RowFormat):
        return f"kvgate.{value!r}"
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)
    if type(value) in (tuple, list):
        items = "".join(f"{literal(item, scope)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    raise Unwritable


def _number(x: float, dtype: torch.dtype) -> str:
    """Return `x` with enough digits to tell it from its neighbours in the dtype."""
    digits = {torch.float32: 9, torch.float16: 5, torch.float64: 9}.get(dtype, 4)
    return str(int(x)) if x.is_integer() and abs(x) < 2**53 else f"{x:.{digits}g}"


def _tensor(x: Tensor) -> str:
    if x.numel() > MAX_ELEMENTS:
        raise Unwritable
    rows = x.cpu().reshape(-1, x.shape[-1] if x.ndim else 1) if x.numel() else x.new_empty(0, 1)
    runs = []
    keyed = zip(bits(rows.contiguous()).tolist(), rows.double().tolist(), strict=True)
    for _, group in itertools.groupby(keyed, key=lambda pair: pair[0]):
        same = list(group)
        numbers = [_number(number, x.dtype) for number in same[0][1]]
        row = numbers[0] if len(set(numbers)) == 1 else f"[{', '.join(numbers)}]"
        runs.append(f"({len(same)}, {row})")
    body = runs[0] if len(runs) == 1 else "".join(f"\n    {run}," for run in runs) + "\n"
    strides = "" if x.is_contiguous() else f", {x.stride()}"
    return f"tensor({x.dtype}, {tuple(x.shape)}, [{body if runs else ''}]{strides})"
