"""A typical mistake, as the change to a problem with which the oracle makes it too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from .problem import Problem, Sequence


class Mistake(NamedTuple):
    cause: str  # a stable name
    says: str
    change: Callable[[Problem, Sequence], Sequence]

    @classmethod
    def of_options(cls, cause: str, says: str, **options: Any) -> Mistake:
        """The kernel acts as if it had been given these options."""
        return cls(cause, says, lambda _, sequence: sequence.with_options(**options))

    @classmethod
    def of_tensor(
        cls, cause: str, says: str, option: str, wrong: Callable[[Sequence, Tensor], Tensor]
    ) -> Mistake:
        """The kernel misreads the tensor of one option."""

        def change(_: Problem, sequence: Sequence) -> Sequence:
            given = getattr(sequence.options, option)
            return sequence.with_options(**{option: wrong(sequence, given)})

        return cls(cause, says, change)

    @classmethod
    def of_scales(
        cls, cause: str, says: str, wrong: Callable[[Tensor, Tensor], tuple[Any, Any]]
    ) -> Mistake:
        """The kernel applies `wrong(k_scale, v_scale)` to the cache, in place of the scales."""

        def change(problem: Problem, sequence: Sequence) -> Sequence:
            k_scale, v_scale = problem.cache_scales["key"], problem.cache_scales["value"]
            for_key, for_value = wrong(k_scale, v_scale)
            key, value = sequence.key * (for_key / k_scale), sequence.value * (for_value / v_scale)
            return replace(sequence, key=key, value=value)

        return cls(cause, says, change)


def head_mistakes(option: str, what: str) -> tuple[Mistake, Mistake]:
    """The two ways to index a tensor that has one entry for each query head."""

    def by_kv_head(sequence: Sequence, x: Tensor) -> Tensor:
        return x[[head // sequence.gqa_ratio for head in range(len(x))]]

    def within_group(sequence: Sequence, x: Tensor) -> Tensor:
        return x[[head % sequence.gqa_ratio for head in range(len(x))]]

    return (
        Mistake.of_tensor("wrong-head", f"{what} are indexed by KV head", option, by_kv_head),
        Mistake.of_tensor(
            "wrong-head", f"{what} are indexed within the group", option, within_group
        ),
    )
