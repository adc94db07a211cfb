"""The judge of a write: do these slots hold these keys, or these values, bit for bit?"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvgate.core.verdict import Failure, contrasted
from kvgate.properties.formats.packed import PackedCodec, wrong_pieces
from kvgate.properties.formats.scaled import FP32_SLACK, Codec, Coded, exact_codes
from kvgate.reference import packed
from kvgate.reference.cache import Cache, bits
from kvgate.reference.layouts import Part

from ..memory.placed import SCALES


def read_slots(cache: Cache, codec: Codec, slots: Tensor) -> Coded:
    return Coded(cache.stored(slots), cache.scales(slots) if codec.per_token else codec.fixed)


@dataclass(frozen=True)
class StoredRows:
    """Rows of a step's `key` or `value`, and what the cache holds in their slots."""

    part: Part
    codec: Codec
    page_size: int
    indices: Tensor  # of the rows, in `key` or `value`
    slots: Tensor
    rows: Tensor
    stored: Coded
    slack: float = 0.0  # a relative error that the rows may have before they are quantised

    def judge(self) -> tuple[Failure | None, Coded]:
        """Return the first fault, if any, and the stored rows with anything wrong put right."""
        wanted, got = self.codec.encode(self.rows), self.stored
        if isinstance(self.codec, PackedCodec):
            failure = self._wrong_piece(self.codec)
            return failure, wanted if failure else got
        if self.codec.per_token and (failure := self._wrong_scale(wanted)):
            return failure, wanted
        right = exact_codes(got.codes, self.rows, got.scales, self.slack)
        codes = torch.where(right, bits(got.codes), bits(wanted.codes)).view(got.codes.dtype)
        return None if right.all() else self._wrong_code(right, codes), Coded(codes, got.scales)

    def _wrong_scale(self, wanted: Coded) -> Failure | None:
        scales, right_scales = torch.as_tensor(self.stored.scales), torch.as_tensor(wanted.scales)
        right = (scales / right_scales - 1).abs() <= FP32_SLACK + self.slack
        for row, head, _ in (~right).nonzero()[:1].tolist():
            values = contrasted(right_scales[row, head], scales[row, head], 6)
            where = f"{SCALES[self.part]} at {self._place(row)}"
            return Failure(
                "wrong-write", f"{self._source(row, head)} should leave {where} as {values}"
            )
        return None

    def _wrong_code(self, right: Tensor, wanted: Tensor) -> Failure:
        at = tuple((~right).nonzero()[0].tolist())
        source = f"{self._source(*at)} = {float(self.rows[at]):.6g}"
        if wanted.element_size() == 1:
            scale = torch.as_tensor(self.stored.scales).expand_as(self.rows)[at]
            source += f" at scale {float(scale):.6g}"
        values = contrasted(wanted.double()[at], self.stored.codes.double()[at], 6)
        return Failure(
            "wrong-write", f"{source} should leave {self._place(at[0])} holding {values}"
        )

    def _wrong_piece(self, codec: PackedCodec) -> Failure | None:
        f, layer, stored = codec.format, float(codec.fixed), self.stored.codes
        for piece, wrong in wrong_pieces(stored, self.rows, f, layer).items():
            for row, head, index in wrong.nonzero()[:1].tolist():
                x = self.rows[row, head]
                what = _in_words(
                    piece, index, x, packed.unpack(stored[row, head], f, len(x)), codec
                )
                message = f"{self._source(row, head)} should leave {self._place(row)} with {what}"
                return Failure("wrong-write", message)
        return None

    def _source(self, row: int, *within: int) -> str:
        return f"{self.part}{[int(self.indices[row]), *within]}"

    def _place(self, row: int) -> str:
        page, offset = divmod(int(self.slots[row]), self.page_size)
        return f"page {page:,}, offset {offset}"


def _in_words(piece: str, index: int, x: Tensor, got: packed.Row, codec: PackedCodec) -> str:
    f, layer = codec.format, float(codec.fixed)
    wanted, groups = packed.quantize(x, f, layer), packed.groups_of(x, f)
    if piece == "scale":
        values = f"{float(wanted.scales[index]):.8g}, not {float(got.scales[index]):.8g}"
        peak = float(groups[index].abs().max())
        return f"the scale {values}, for group {index}, whose largest size is {peak:.6g}"
    if piece == "code":
        code = packed.codes_for(groups / layer, got.scales, f).flatten()[index]
        scale = float(got.scales[index // f.group]) * layer
        values = f"{float(code):g}, not {float(got.codes.flatten()[index]):g}"
        return f"the code {values}, for channel {index}: {float(x[index]):.6g} at scale {scale:.6g}"
    if piece == "tail":
        values = contrasted(wanted.tail[index], got.tail[index], 6)
        return f"{values}, in the unscaled channel {len(x) - f.tail + index}"
    return "zeros in the padding after its scales"
