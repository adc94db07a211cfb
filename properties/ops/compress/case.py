"""A case of the compressor. The key cache holds its states, and the value cache their scores."""

from collections.abc import Iterator
from typing import Annotated, Self

from msgspec import Meta

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.spec.shrinking import Simplest, Trait, with_defaults


def can_compress(layer: Case) -> bool:
    is_plain = layer.features <= {"csr_table"} and not layer.quantized
    has_one_head = layer.attn_type == "decoder" and layer.kv_heads == 1
    return is_plain and has_one_head and layer.head_size % 8 == 0


class CompressCase(Case):
    PROPERTIES = {
        "compress": "each group of tokens is pooled, normalised and rotated into one entry"
    }

    compress_ratio: Annotated[int, Meta(ge=1, le=1024)] = 4  # tokens in each group
    compress_overlap: bool = False  # An entry also pools the group before its own.
    norm_eps: Annotated[float, Meta(gt=0, le=1)] = 1e-6

    def with_turn(self, turn: int) -> Self:
        """An epsilon of 0.25 is large enough to show if a kernel leaves it out."""
        return super().with_turn(turn).but(norm_eps=0.25 if turn % 2 else 1e-6)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not can_compress(self):
            yield "compress needs a plain decoder with one KV head, of a size that 8 divides"
        ratio = self.compress_ratio
        if not any(n // ratio > self.context(seq) // ratio for seq, (_, n) in enumerate(self.seqs)):
            yield "seqs: no token of this step ends a group of compress_ratio tokens"

    def layer_words(self) -> list[str]:
        overlap = " with overlap" if self.compress_overlap else ""
        return [*super().layer_words(), f"ratio {self.compress_ratio}{overlap}"]

    def traits(self, simplest: Simplest) -> Iterator[Trait]:
        yield from with_defaults(self, ["compress_overlap", "compress_ratio"])
        yield from super().traits(simplest)
        yield from with_defaults(self, ["norm_eps"], incidental=True)
