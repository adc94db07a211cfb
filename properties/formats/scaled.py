"""How the keys or the values of a case are stored, and which stored codes are right."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.inputs.generated import power_of_two
from kvgate.reference import fp8
from kvgate.reference.cache import bits

FP32_SLACK = 2.0**-21


class Coded(NamedTuple):
    codes: Tensor
    scales: Tensor | float


class Codec:
    def __init__(self, case: Case, scales: Tensor | None) -> None:
        """`scales` are the problem's, for this part of the cache."""
        self.dtype, self.per_token = getattr(torch, case.cache_dtype), case.scaling == "token_head"
        self.fixed: Tensor | float = 1.0
        if scales is not None:
            self.fixed = scales if case.scaling == "head" else float(scales[0])

    def encode(self, rows: Tensor) -> Coded:
        scales = fp8.token_scales(rows, self.dtype) if self.per_token else self.fixed
        return Coded(fp8.quantize(rows, self.dtype, scales), scales)

    def meaning(self, coded: Coded) -> Tensor:
        return fp8.dequantize(*coded)

    def through_the_cache(self, rows: Tensor) -> Tensor:
        return self.meaning(self.encode(rows))

    def poisoned(self, row: Tensor) -> Tensor:
        """The codes of an unowned slot. Any scale of its own is 1."""
        return fp8.quantize(row, self.dtype, self.fixed)

    def filler(self, poison: float) -> Tensor:
        """One code, for the gaps between rows."""
        scale = float(torch.as_tensor(self.fixed).max())
        return fp8.quantize(torch.tensor(poison), self.dtype, scale)

    def right_rows(self, got: Coded, rows: Tensor) -> Tensor:
        """[rows, heads]: which were stored rightly, given their scales."""
        return exact_codes(got.codes, rows, got.scales).all(-1)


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
