"""A property is one claim about an operation, with a recipe for the cases that test it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvgate.core.choices import Choices
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement

Adjustment = Callable[[Choices, Any, Any], Any]  # It takes a case and the capabilities.


def _unchanged(choices: Choices, case: Any, capabilities: Any) -> Any:
    return case


class Property(NamedTuple):
    name: str  # The case class's `PROPERTIES` has its claim.
    cases: int = 200  # how many cases the quick profile draws
    inputs: tuple[str, ...] = ()  # the kinds of numbers to draw; by default, all that the case has
    hazards: str | None = None  # a kind of hazard that every case has
    # This calls the backend and judges it. By default the operation's `check` does, with one call.
    check: Callable[[BackendUnderTest, Any], Judgement] | None = None

    # Which capabilities and layers the property applies to.
    why_not: Callable[[Any], str | None] = lambda capabilities: None
    suits: Callable[[Any], bool] = lambda layer: True

    # How a case is made to test the claim.
    min_seqs: int = 1
    min_queries: int = 1
    vary: Adjustment = _unchanged  # This adds variety to a drawn case, before it is made cheap.
    fit: Adjustment = _unchanged  # This comes last, and gives a case what the property needs.
    cheap_tokens: bool = False  # The call attends to nothing, so it can afford long prefills.

    # What a pass requires of the property.
    needs_long_case: bool = True  # It must have judged a sequence of several pages and tiles.
    is_main: bool = False  # Each declared value is required of it, and not of every property.
    # This returns further requirements, each with the changes to the capabilities that force it.
    each_value: Callable[[Any], dict[str, dict[str, Any]]] = lambda capabilities: {}

    # Where else its cases go.
    in_packs: bool = True  # A file can hold a case, as it is one call on dense tensors.
    only_by_name: bool = False  # `strategies.cases` leaves it out, as it can crash the process.
    steered: bool = False  # Further cases are aimed at the tiles that the kernels turn out to have.
    # From steps on this many layers, cases are steered to both sides of the target's comparisons.
    starts: int = 3
    swept: bool = False  # Further cases try every length in a range, on each path of the target.
    large: bool = False  # Further cases are as large as the device can afford.
