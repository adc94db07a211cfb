"""What a property is: a name, what it draws, and a function that calls the backend and asserts."""

from collections.abc import Callable
from typing import NamedTuple

from kvgate.core.choices import Choices
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.ops.attention.case import Case


class Property(NamedTuple):
    name: str
    check: Callable[[BackendUnderTest, Case], Judgement]
    cases: int  # how many the quick profile draws
    inputs: tuple[str, ...] = ("keyed_census", "randn")
    hazards: str | None = None  # a kind of hazard that every case has
    suits: Callable[[Case], bool] = lambda layer: True
    min_seqs: int = 1
    min_queries: int = 1
    adjust: Callable[[Choices, Case], Case] = lambda choices, case: case  # a drawn step, to fit


def has_cache(layer: Case) -> bool:
    return layer.paged


def masks_by_position(layer: Case) -> bool:
    """Whether its mask follows from positions alone, and so holds from one step to the next."""
    return not (layer.tree or layer.prefix_ranges)
