"""A case of the indexer. The step's query is the indexer's, and the key cache is its cache."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from kvgate.core.ladder import smaller_values
from kvgate.core.sizes import allows
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.spec.case import MAX_ELEMENTS
from kvgate.properties.spec.shrinking import Move, Simplest, Trait, with_defaults

CLOSENESS = (2, 5, 8, 11)  # A closer set of logits would be within rounding of a tie.


def can_index(layer: Case) -> bool:
    is_plain = layer.features <= {"mla", "packed_rows", "csr_table"}
    return layer.attn_type == "decoder" and layer.kv_heads == 1 and is_plain


class IndexerCase(Case):
    PROPERTIES = {
        "indexer_logits": "the indexer scores each key that a query sees, up to rounding",
        "indexer_topk": "the indexer chooses keys that no other key beats beyond rounding",
    }

    INPUTS = (*Case.INPUTS, "close_scores")

    index_topk: Annotated[int, Meta(ge=1, le=2**14)] = 16  # how many keys each query chooses
    weight_signs: Literal["mixed", "positive", "negative"] = "mixed"  # of the heads' weights
    # The second half of each query is scaled by 2^-closeness. With the inputs close_scores, the
    # logits then differ by about that share of their size.
    closeness: Annotated[int, Meta(ge=0, le=16)] = 0

    @property
    def chooses(self) -> bool:
        return self.property == "indexer_topk"

    def with_turn(self, turn: int) -> Self:
        case = super().with_turn(turn).but(weight_signs=("mixed", "positive", "negative")[turn % 3])
        if self.inputs == "close_scores" and not self.closeness:
            return case.but(closeness=CLOSENESS[turn % len(CLOSENESS)])
        return case

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not can_index(self):
            yield f"{self.property} needs a plain causal decoder with one KV head"
        if not self.chooses and self.index_topk != 16:
            yield "property must be indexer_topk for index_topk"

    def too_large(self) -> Iterator[str]:
        yield from super().too_large()
        if (self.tokens + self.padding) * self.max_seq_len > MAX_ELEMENTS:
            yield "seqs: the indexer's logits would exceed 2^27 elements"

    def undeclared(self, capabilities: Any) -> Iterator[str]:
        yield from super().undeclared(capabilities)
        if self.chooses and not allows(capabilities.topk_sizes, self.index_topk):
            yield f"index_topk {self.index_topk}"

    def settings(self) -> dict[str, list[str]]:
        return super().settings() | ({"topk": [str(self.index_topk)]} if self.chooses else {})

    def layer_words(self) -> list[str]:
        return super().layer_words() + ([f"top {self.index_topk}"] if self.chooses else [])

    def traits(self, simplest: Simplest) -> Iterator[Trait]:
        yield from super().traits(simplest)
        yield from with_defaults(self, ["weight_signs", "closeness"], incidental=True)

    def moves(self) -> Sequence[Move]:
        return *super().moves(), _smaller_topk


def _smaller_topk(case: IndexerCase, simplest: Simplest) -> Iterator[IndexerCase]:
    return (case.but(index_topk=k) for k in smaller_values(case.index_topk))
