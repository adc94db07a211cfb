"""A cache of plain numbers, or of fp8 or int8 codes that each mean code * scale."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.core.verdict import contrasted
from kvgate.properties.formats.codec import FP32_SLACK, Codec, Coded, Write, power_of_two
from kvgate.properties.judge.suspects import Suspect
from kvgate.reference import fp8
from kvgate.reference.cache import bits


class ScaledCodec(Codec):
    def __init__(self, dtype: torch.dtype, fixed: Tensor | float, per_token: bool) -> None:
        self.dtype, self.fixed, self.per_token = dtype, fixed, per_token

    def encode(self, rows: Tensor) -> Coded:
        scales = fp8.token_scales(rows, self.dtype) if self.per_token else self.fixed
        return Coded(fp8.quantize(rows, self.dtype, scales), scales)

    def dequantized(self, coded: Coded) -> Tensor:
        return fp8.dequantize(*coded)

    def poisoned(self, row: Tensor) -> Tensor:
        return fp8.quantize(row, self.dtype, self.fixed)

    def filler(self, poison: float) -> Tensor:
        scale = float(torch.as_tensor(self.fixed).max())
        return fp8.quantize(torch.tensor(poison), self.dtype, scale)

    def edge_rows(self, stream: Stream, shape: tuple[int, int, int], dtype: str) -> np.ndarray:
        format = self.dtype if self.dtype.itemsize == 1 else torch.float8_e5m2
        info = torch.finfo(getattr(torch, dtype))
        codes = torch.arange(128, dtype=torch.uint8).view(format).double().numpy()
        codes = codes[np.isfinite(codes)]
        ties = (codes[1:] + codes[:-1]) / 2
        low = codes[1] * np.array([0, 2.0**-8, 0.25, 0.49, 0.5, 0.51, 0.75, 1.5])
        high = codes[-1] * np.array([1, 1.02, 1.05, 1.08, 1.14, 2, 100, 1e20])
        groups = [codes, ties, ties * (1 + info.eps), ties * (1 - info.eps), low, high]
        options = [group[stream.integers(len(group), *shape)] for group in groups]
        chosen = np.choose(stream.integers(len(groups), *shape), options) * float(self.fixed)
        return np.asarray(chosen).clip(max=min(info.max, 1e30)) * stream.signs(*shape)

    def judge(self, write: Write) -> tuple[str | None, Coded]:
        wanted, got = self.encode(write.rows), write.stored
        if self.per_token and (fault := _wrong_scale(write, wanted)):
            return fault, wanted
        right = exact_codes(got.codes, write.rows, got.scales, write.slack)
        codes = torch.where(right, bits(got.codes), bits(wanted.codes)).view(got.codes.dtype)
        return None if right.all() else _wrong_code(write, right, codes), Coded(codes, got.scales)

    def right_rows(self, got: Coded, rows: Tensor) -> Tensor:
        return exact_codes(got.codes, rows, got.scales).all(-1)

    def mistakes(self) -> Sequence[Suspect[list[Write]]]:
        def has_wrong_scales(writes: list[Write]) -> bool:
            return self.per_token and any(_wrong_scale(x, self.encode(x.rows)) for x in writes)

        def leaves_slots_unwritten(writes: list[Write]) -> bool:
            for write in writes:
                got, scales = write.stored.codes, self.judge(write)[1].scales
                untouched = bits(got) == bits(write.previous.codes)
                if not (untouched | exact_codes(got, write.rows, scales)).all():
                    return False
            return True

        scale = "a token's scale is not its largest size over the format's"
        unwritten = "the write never reaches some of its slots"
        return (
            Suspect("token-scale", scale, has_wrong_scales),
            Suspect("unwritten-slot", unwritten, leaves_slots_unwritten),
            *_WRONG_CODES,
        )


def exact_codes(got: Tensor, rows: Tensor, scale: Tensor | float, slack: float = 0.0) -> Tensor:
    """Return which codes are right.

    x * (1 / scale) may round to the other side of a tie, unless it is exact. int8 ties may go
    either way, since kernels round them away from zero as often as to even.
    """
    if isinstance(scale, Tensor) or scale != power_of_two(scale) or got.dtype == torch.int8:
        slack += FP32_SLACK
    scale = scale.double() if isinstance(scale, Tensor) else scale
    choices = (fp8.quantize(rows, got.dtype, scale * (1 + x)) for x in {0.0, -slack, slack})
    return torch.stack([bits(got) == bits(choice) for choice in choices]).any(0)


def _wrong_scale(write: Write, wanted: Coded) -> str | None:
    scales, right_scales = torch.as_tensor(write.stored.scales), torch.as_tensor(wanted.scales)
    right = (scales / right_scales - 1).abs() <= FP32_SLACK + write.slack
    if right.all():
        return None
    row, head, _ = (~right).nonzero()[0].tolist()
    values = contrasted(right_scales[row, head], scales[row, head], 6)
    where = f"{write.name[0]}_scale at {write.place(row)}"
    return f"{write.source(row, head)} should leave {where} as {values}"


def _wrong_code(write: Write, right: Tensor, wanted: Tensor) -> str:
    at = tuple((~right).nonzero()[0].tolist())
    source = f"{write.source(*at)} = {float(write.rows[at]):.6g}"
    if wanted.element_size() == 1:
        scale = torch.as_tensor(write.stored.scales).expand_as(write.rows)[at]
        source += f" at scale {float(scale):.6g}"
    values = contrasted(wanted.double()[at], write.stored.codes.double()[at], 6)
    return f"{source} should leave {write.place(at[0])} holding {values}"


# This returns which codes a mistake explains, given those codes, the rows, their scale, and the
# scale of the other cache.
_Scale = Tensor | float
_Explains = Callable[[Tensor, Tensor, _Scale, _Scale], Tensor]


def _mistake(cause: str, says: str, explains: _Explains) -> Suspect[list[Write]]:
    def reproduces(writes: list[Write]) -> bool:
        wrong = [
            x for x in writes if not exact_codes(x.stored.codes, x.rows, x.stored.scales).all()
        ]
        explained = (
            explains(x.stored.codes, x.rows, x.stored.scales, x.other_scale) for x in wrong
        )
        return bool(wrong) and all(each.all() for each in explained)

    return Suspect(cause, says, reproduces)


def _except(where: Callable[[Tensor, Tensor, Tensor], Tensor]) -> _Explains:
    """Return a test that codes are right wherever `where(stored, exact, is_adjacent)` is false."""

    def explains(got: Tensor, rows: Tensor, scale: _Scale, _: _Scale) -> Tensor:
        rounded = fp8.quantize(rows, got.dtype, scale)
        adjacent = (bits(got) - bits(rounded) == 1) | (bits(rounded) - bits(got) == 1)
        return exact_codes(got, rows, scale) | where(got, rows.double() / scale, adjacent)

    return explains


def _other_format(got: Tensor, rows: Tensor, scale: _Scale, _: _Scale) -> Tensor:
    formats = [dtype for dtype in fp8.FORMATS if dtype.itemsize == got.element_size()]
    matches = (exact_codes(got.view(dtype), rows, scale).all() for dtype in formats)
    return torch.tensor(any(matches))


_WRONG_CODES = (
    _mistake(
        "kv-scale-ignored",
        "the scale is not applied",
        lambda got, x, s, _: exact_codes(got, x, 1.0),
    ),
    _mistake(
        "kv-scale-inverted",
        "rows are multiplied by the scale, not divided",
        lambda got, x, s, _: exact_codes(got, x, 1 / s),
    ),
    _mistake(
        "kv-scales-swapped",
        "the other cache's scale is used",
        lambda got, x, _, other: exact_codes(got, x, other),
    ),
    _mistake("fp8-format", "the codes are those of another fp8 format", _other_format),
    _mistake(
        "fp8-saturation",
        "values beyond the format's range are not clamped to its largest",
        _except(lambda got, x, _: x.abs() > fp8.largest(got.dtype)),
    ),
    _mistake(
        "fp8-underflow",
        "subnormals, or values that round to zero, are stored wrongly",
        _except(
            lambda got, x, _: (
                x.abs() < (torch.finfo(got.dtype).tiny if got.is_floating_point() else 0)
            )
        ),
    ),
    _mistake(
        "rounding",
        "values are truncated toward zero, not rounded to nearest",
        _except(lambda got, x, adjacent: adjacent & (got.double().abs() < x.abs())),
    ),
    _mistake(
        "rounding",
        "some values go to the wrong neighbour: ties not to even, or two roundings in a row",
        _except(lambda got, x, adjacent: adjacent),
    ),
)
