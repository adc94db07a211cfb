"""A typical mistake of kernels, as a change to a problem after which the oracle makes it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from .problem import Problem, Sequence


class Mistake(NamedTuple):
    cause: str  # a short name that stays the same from one release to the next
    says: str  # This completes the sentence "It is reproduced by this mistake: ...".
    change: Callable[[Problem, Sequence], Sequence]

    @classmethod
    def of_options(cls, cause: str, says: str, **options: Any) -> Mistake:
        """Return the mistake of acting as if these options had been given."""
        return cls(cause, says, lambda _, sequence: sequence.with_options(**options))

    @classmethod
    def of_tensor(
        cls, cause: str, says: str, option: str, wrong: Callable[[Sequence, Tensor], Tensor]
    ) -> Mistake:
        """Return the mistake of reading one option's tensor as `wrong(sequence, tensor)`."""

        def change(_: Problem, sequence: Sequence) -> Sequence:
            given = getattr(sequence.options, option)
            return sequence.with_options(**{option: wrong(sequence, given)})

        return cls(cause, says, change)


def head_mistakes(option: str, what: str) -> list[Mistake]:
    """Return the two wrong ways to index a tensor that has one entry for each query head."""

    def by_kv_head(sequence: Sequence, x: Tensor) -> Tensor:
        return x[[head // sequence.gqa_ratio for head in range(len(x))]]

    def within_group(sequence: Sequence, x: Tensor) -> Tensor:
        return x[[head % sequence.gqa_ratio for head in range(len(x))]]

    ways = {"by KV head": by_kv_head, "within the group": within_group}
    return [
        Mistake.of_tensor("wrong-head", f"{what} are indexed {how}", option, wrong)
        for how, wrong in ways.items()
    ]
