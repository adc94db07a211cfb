"""One way in which a finding fails, and how to recognise it on another case."""

from typing import NamedTuple

from kvgate.core.verdict import Failure, Verdict
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest
from kvgate.runner.triage import signature


class Form(NamedTuple):
    """Implements `kvgate.models.reach.Form`, which describes each method."""

    case: BaseCase
    failure: Failure
    conditions: frozenset[signature.Condition]  # the conditions whose controls passed
    simplest: Simplest

    @property
    def needs(self) -> set[str]:
        return {condition.name for condition in self.conditions}

    def traits_missing_from(self, case: BaseCase) -> set[str]:
        needed = {condition.name for condition in self.conditions if not condition.least}
        return needed - signature.trait_names(case, self.simplest)

    def shows_in(self, case: BaseCase, verdict: Verdict) -> bool:
        return any(signature.shows_as(self.failure, case, each) for each in verdict.failures)

    def controls(self, case: BaseCase) -> dict[str, BaseCase]:
        controls = signature.controls(case, self.conditions, self.simplest)
        return {condition.name: trait.without for condition, trait in controls.items()}
