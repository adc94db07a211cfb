"""A case of the cache write, which is the first half of a step of attention."""

from collections.abc import Iterator

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.spec.shrinking import Simplest, Trait


def can_rotate(layer: Case) -> bool:
    unsuited = {"mla", "fp8_query", "kv_sharing", "packed_rows"}
    return layer.attn_type == "decoder" and not layer.features & unsuited


class WriteCase(Case):
    PROPERTIES = {
        "write": "writes are exact and touch nothing else",
        "rope_write": "fused RoPE and write equals the two steps apart",
    }

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.cached or not self.paged:
            yield f"property is {self.property}, but this step has nothing to write"
        if self.property == "rope_write":
            rotary = self.rotary_size or self.head_size
            if rotary % 2 or rotary > self.head_size:
                yield "rotary_size must be even, and at most head_size"
            if not can_rotate(self):
                yield "rope_write needs a decoder, and no MLA, fp8 query, shared or packed cache"

    def sizes(self) -> dict[str, int]:
        return {"tokens in a write": self.tokens}

    def layer_words(self) -> list[str]:
        words = super().layer_words()
        if self.property == "rope_write":
            words.append(f"{self.rope_style} on {self.rotary_size or 'all'}")
        return words

    def traits(self, simplest: Simplest) -> Iterator[Trait]:
        yield Trait("rope_style", "in the neox style", self.but(rope_style="neox"))
        yield Trait("rotary_size", "when every channel rotates", self.but(rotary_size=None))
        yield from super().traits(simplest)
