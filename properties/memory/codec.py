"""How the keys or the values of a case are stored, and which stored codes are right."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.properties.inputs.generated import power_of_two
from kvgate.properties.spec.case import Case
from kvgate.reference import fp8
from kvgate.reference.cache import bits
from kvgate.reference.layouts import Part

# Of the case's scale, by head. Powers of two keep probes exact; one below 1 would saturate them.
_HEAD_FACTORS = {"key": (2, 1, 8, 4), "value": (1, 4, 2, 8)}
FP32_SLACK = 2.0**-21


class Coded(NamedTuple):
    codes: Tensor
    scales: Tensor | float

    @property
    def meaning(self) -> Tensor:
        return fp8.dequantize(self.codes, self.scales)


class Codec:
    def __init__(self, case: Case, part: Part) -> None:
        self.dtype, self.per_token = getattr(torch, case.cache_dtype), case.scaling == "token_head"
        # As the backend gets it, rounded to fp32.
        self.base = torch.tensor(case.k_scale if part == "key" else case.value_scale).item()
        self.fixed: Tensor | float = self.base
        if case.scaling == "head":
            factors = torch.tensor(_HEAD_FACTORS[part])[torch.arange(case.kv_heads) % 4]
            self.fixed = self.base * factors[:, None].float()

    def encode(self, rows: Tensor) -> Coded:
        scales = fp8.token_scales(rows, self.dtype) if self.per_token else self.fixed
        return Coded(fp8.quantize(rows, self.dtype, scales), scales)


def exact_codes(got: Tensor, rows: Tensor, scale: Tensor | float, slack: float = 0.0) -> Tensor:
    """Which codes are right.

    x * (1 / scale) may round to the other side of a tie, unless it is exact. int8 ties may go
    either way, since kernels round them away from zero as often as to even.
    """
    if isinstance(scale, Tensor) or scale != power_of_two(scale) or got.dtype == torch.int8:
        slack += FP32_SLACK
    scale = scale.double() if isinstance(scale, Tensor) else scale
    choices = (fp8.quantize(rows, got.dtype, scale * (1 + x)) for x in {0.0, -slack, slack})
    return torch.stack([bits(got) == bits(choice) for choice in choices]).any(0)


def nearest_meaning(codes: Tensor, scale: float, wanted: Tensor) -> Tensor:
    """Of all the numbers that round to each fp8 code, the one nearest to `wanted`."""
    grid = torch.arange(256, dtype=torch.uint8).view(codes.dtype).double()
    grid, got = grid[grid.isfinite()].unique(), codes.double()
    infinity = grid.new_tensor([torch.inf])
    edges = torch.cat([-infinity, (grid[1:] + grid[:-1]) / 2, infinity]) * scale
    index = torch.searchsorted(grid, got.nan_to_num(0).contiguous())
    return torch.where(got.isnan(), got, wanted.clamp(edges[index], edges[index + 1]))
