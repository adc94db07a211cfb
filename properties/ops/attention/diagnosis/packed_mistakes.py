"""Known mistakes in a write of packed rows. Most make it the right write of another format."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from kvgate.properties.formats.packed import wrong_pieces
from kvgate.reference import packed
from kvgate.reference.formats import LARGEST_CODE, RowFormat

from ..checks.step import Step
from .mistakes import Suspect

_Write = tuple[Tensor, Tensor, RowFormat, float]  # the arguments of `wrong_pieces`


def _writes(step: Step) -> Iterator[_Write]:
    assert step.case.row_format is not None
    for part, (stored, scale) in step.writes.written.items():
        yield stored, step.placed.new[part][step.writes.rows], step.case.row_format, float(scale)


def _wrong(write: _Write) -> set[str]:
    return {piece for piece, wrong in wrong_pieces(*write).items() if wrong.any()}


def _as_format(cause: str, says: str, change: Callable[[RowFormat], RowFormat]) -> Suspect[Step]:
    def reproduces(step: Step) -> bool:
        return not any(_wrong((got, x, change(f), s)) for got, x, f, s in _writes(step))

    return Suspect(cause, says, reproduces)


def _only(piece: str, cause: str, says: str) -> Suspect[Step]:
    return Suspect(cause, says, lambda step: all(_wrong(x) <= {piece} for x in _writes(step)))


def _without_layer_scale(step: Step) -> bool:
    return not any(_wrong((got, x, f, 1.0)) for got, x, f, _ in _writes(step))


def _to_a_neighbour(step: Step) -> bool:
    """Only codes are wrong, and each is the code just above or just below its value."""

    def adjacent(stored: Tensor, rows: Tensor, f: RowFormat, layer: float) -> bool:
        got = packed.unpack(stored, f, rows.shape[-1])
        exact = (packed.groups_of(rows, f) / layer / got.scales).nan_to_num(0)
        exact = exact.clamp(-LARGEST_CODE[f.codes], LARGEST_CODE[f.codes])
        between = packed.nearest((got.codes + exact) / 2, f.codes)
        return bool(((between == got.codes) | (between == packed.nearest(exact, f.codes))).all())

    return all(_wrong(write) <= {"code"} and adjacent(*write) for write in _writes(step))


PACKED_MISTAKES = (
    _as_format(
        "nibble-order",
        "the two codes of each byte are the other way round",
        lambda f: replace(f, low_nibble_first=not f.low_nibble_first),
    ),
    _as_format(
        "scale-order",
        "the scales are in the order of their groups",
        lambda f: replace(f, scale_stripes=1),
    ),
    _as_format("scale-floor", "the scales have no floor", lambda f: replace(f, least_scale=0.0)),
    _as_format(
        "scale-floor",
        "the floor is applied after dividing by the largest code, not before",
        lambda f: replace(f, least_scale=f.least_scale * LARGEST_CODE[f.codes]),
    ),
    _as_format(
        "scale-floor",
        "the floor is applied before dividing by the largest code, not after",
        lambda f: replace(f, least_scale=f.least_scale / LARGEST_CODE[f.codes]),
    ),
    Suspect("kv-scale-ignored", "the layer's scale is not applied", _without_layer_scale),
    Suspect(
        "rounding", "some values go to the wrong one of the two nearest codes", _to_a_neighbour
    ),
    _only("scale", "group-scale", "some scales are chosen otherwise, and the codes fit them"),
    _only("tail", "packed-tail", "only the unscaled channels are wrong"),
    _only("padding", "packed-padding", "the padding after the scales is not set to zero"),
)
