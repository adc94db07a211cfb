"""A hazard is a state of memory that a serving engine can produce and a tidy test does not."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Hazard(NamedTuple):
    kind: Literal["table", "nan", "strides", "addresses", "indices", "other"]
    means: str  # This completes the sentence "It happens only when ...".
    applies: Callable[[Any], bool] = lambda case: True
    waived_by: tuple[str, ...] = ()  # A backend that assumes any of these never gets the hazard.
    feature: str | None = None  # If set, only a backend that declares this feature gets the hazard.


# `Operation.placed` applies these to the tensors of any operation.
COMMON_HAZARDS = {
    "nan_padding": Hazard(
        "nan", "padding rows, and gaps around tensors, hold NaN", waived_by=("finite_unused_slots",)
    ),
    "strided_rows": Hazard(
        "strides", "the tensors have gaps between their rows", waived_by=("dense_strides",)
    ),
    "uneven_strides": Hazard(
        "strides",
        "each tensor has gaps of its own size, along every axis but the innermost",
        waived_by=("dense_strides", "dense_rows"),
    ),
    "far_rows": Hazard(
        "addresses",
        "the last row of a pool is 2^31 elements from its first",
        waived_by=("dense_strides", "small_pool"),
    ),
}
