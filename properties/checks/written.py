"""What a step left in the slots that it was told to write, and whether that is right."""

import torch
from torch import Tensor

from kvgate.core.verdict import Failure, contrasted
from kvgate.properties.memory.codec import FP32_SLACK, Coded, exact_codes
from kvgate.properties.memory.packed_codec import PackedCodec, wrong_pieces
from kvgate.properties.memory.placed import SCALES, PlacedBatch
from kvgate.reference import packed
from kvgate.reference.cache import bits
from kvgate.reference.layouts import Part


class Writes:
    def __init__(self, placed: PlacedBatch) -> None:
        self.placed, mapping = placed, placed.slot_mapping
        self.rows = ((mapping >= 0) & (not placed.case.shares_cache)).nonzero()[:, 0]
        self.slots = mapping[self.rows]
        self.slack = 0.0  # a relative error that the rows may have before they are quantised
        self.previous: dict[Part, Coded] = {}  # what the slots held before the write
        self.written: dict[Part, Coded] = {}
        self.held: dict[Part, Coded] = {}  # what was written, with anything wrong put right

    def before(self) -> None:
        self.previous = self._read()

    def lift(self) -> None:
        """Take the written rows out, so that any change that is left is a stray one."""
        self.written = self._read()
        self._put(self.previous)

    def judge(self) -> list[Failure]:
        """And put the rows back as they should be."""
        failures = [failure for part in self.written if (failure := self._judge(part))]
        self._put(self.held)
        return failures

    def _read(self) -> dict[Part, Coded]:
        def coded(part: Part) -> Coded:
            cache, codec = self.placed.caches[part], self.placed.codecs[part]
            scales = cache.scales(self.slots) if codec.per_token else codec.fixed
            return Coded(cache.stored(self.slots), scales)

        return {part: coded(part) for part in self.placed.caches}

    def _put(self, rows: dict[Part, Coded]) -> None:
        for part, coded in rows.items():
            self.placed.caches[part].store(self.slots, *coded)

    def _judge(self, part: Part) -> Failure | None:
        rows, got = self.placed.new[part][self.rows], self.written[part]
        wanted = self.held[part] = self.placed.codecs[part].encode(rows)
        if isinstance(codec := self.placed.codecs[part], PackedCodec):
            return self._judge_packed(part, codec, rows)
        if self.placed.codecs[part].per_token:
            scales, right_scales = torch.as_tensor(got.scales), torch.as_tensor(wanted.scales)
            right = (scales / right_scales - 1).abs() <= FP32_SLACK + self.slack
            for row, head, _ in (~right).nonzero()[:1].tolist():
                values = contrasted(right_scales[row, head], scales[row, head], 6)
                source = f"{part}[{int(self.rows[row])}, {head}]"
                message = f"{source} should leave {SCALES[part]} at {self._place(row)} as {values}"
                return Failure("wrong-write", message)
        right = exact_codes(got.codes, rows, got.scales, self.slack)
        codes = torch.where(right, bits(got.codes), bits(wanted.codes)).view(got.codes.dtype)
        self.held[part] = Coded(codes, got.scales)
        return None if right.all() else self._blame(part, rows, right)

    def _judge_packed(self, part: Part, codec: PackedCodec, rows: Tensor) -> Failure | None:
        f, layer, stored = codec.format, float(codec.fixed), self.written[part].codes
        for piece, wrong in wrong_pieces(stored, rows, f, layer).items():
            for row, head, index in wrong.nonzero()[:1].tolist():
                x, source = rows[row, head], f"{part}[{int(self.rows[row])}, {head}]"
                what = _wrong_piece(
                    piece, index, x, packed.unpack(stored[row, head], f, len(x)), codec
                )
                return Failure(
                    "wrong-write", f"{source} should leave {self._place(row)} with {what}"
                )
        self.held[part] = self.written[part]
        return None

    def _blame(self, part: Part, rows: Tensor, right: Tensor) -> Failure:
        row, head, channel = at = tuple((~right).nonzero()[0].tolist())
        got, wanted = self.written[part], self.held[part]
        source = f"{part}[{int(self.rows[row])}, {head}, {channel}] = {float(rows[at]):.6g}"
        if self.placed.case.quantized:
            source += f" at scale {float(torch.as_tensor(got.scales).expand_as(rows)[at]):.6g}"
        stored = contrasted(wanted.codes.double()[at], got.codes.double()[at], 6)
        return Failure("wrong-write", f"{source} should leave {self._place(row)} holding {stored}")

    def _place(self, row: int) -> str:
        page, offset = divmod(int(self.slots[row]), self.placed.case.page_size)
        return f"page {page:,}, offset {offset}"


def _wrong_piece(piece: str, index: int, x: Tensor, got: packed.Row, codec: PackedCodec) -> str:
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
