"""Known mistakes of a cache write, named only if making them gives the codes that were stored."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvgate.properties.formats.scaled import exact_codes
from kvgate.reference import fp8
from kvgate.reference.cache import bits

from ..checks.step import Step
from .mistakes import Suspect

# Given the stored codes, the rows, their scale and the other part's: which codes it explains.
_Scale = Tensor | float
_Explains = Callable[[Tensor, Tensor, _Scale, _Scale], Tensor]


def _mistake(cause: str, says: str, explains: _Explains) -> Suspect[Step]:
    def reproduces(step: Step) -> bool:
        placed, wrong = step.placed, False
        for part, (got, scales) in step.writes.written.items():
            rows = placed.new[part][step.writes.rows]
            other = placed.codecs["key" if part == "value" else "value"].fixed
            if not exact_codes(got, rows, scales).all():
                wrong = True
                if not explains(got, rows, scales, other).all():
                    return False
        return wrong

    return Suspect(cause, says, reproduces)


def _except(where: Callable[[Tensor, Tensor, Tensor], Tensor]) -> _Explains:
    """Right, except `where`, given the stored value, the exact one and the rounded one."""

    def explains(got: Tensor, rows: Tensor, scale: _Scale, _: _Scale) -> Tensor:
        rounded = fp8.quantize(rows, got.dtype, scale)
        adjacent = (bits(got) - bits(rounded) == 1) | (bits(rounded) - bits(got) == 1)
        return exact_codes(got, rows, scale) | where(got, rows.double() / scale, adjacent)

    return explains


def _other_format(got: Tensor, rows: Tensor, scale: _Scale, _: _Scale) -> Tensor:
    formats = [dtype for dtype in fp8.FORMATS if dtype.itemsize == got.element_size()]
    matches = (exact_codes(got.view(dtype), rows, scale).all() for dtype in formats)
    return torch.tensor(any(matches))


def _unwritten(step: Step) -> bool:
    for part, (got, _) in step.writes.written.items():
        rows = step.placed.new[part][step.writes.rows]
        untouched = bits(got) == bits(step.writes.previous[part].codes)
        if not (untouched | exact_codes(got, rows, step.writes.held[part].scales)).all():
            return False
    return True


def _wrong_scales(step: Step) -> bool:
    written, held = step.writes.written, step.writes.held
    return step.case.scaling == "token_head" and any(
        written[part].scales is not held[part].scales for part in written
    )


WRITE_MISTAKES = (
    Suspect(
        "token-scale", "a token's scale is not its largest size over the format's", _wrong_scales
    ),
    Suspect("unwritten-slot", "the write never reaches some of its slots", _unwritten),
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
