"""A finding with all the cases that fail in its way, and the rule for when two are one bug."""

from dataclasses import dataclass, field

from kvgate.core.verdict import SYMPTOMS
from kvgate.models import table
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.result import Finding
from kvgate.runner.triage.form import Form
from kvgate.runner.triage.investigation import Examined, has_specific_cause
from kvgate.runner.triage.signature import Condition, Signature

_TRIES_FOR_CONDITIONS = 3


@dataclass(eq=False)
class Group:
    finding: Finding
    signatures: list[Signature]  # The finding's own signature comes first.
    cases: set[BaseCase]  # every case that failed in this way
    needs: tuple[str, ...] = ()  # the conditions without which the finding's own case passes
    controlled: set[BaseCase] = field(default_factory=set)  # the cases whose controls were queued
    forms: list[Form] = field(default_factory=list)  # The finding's own form comes first.
    on_models: list[BaseCase] = field(default_factory=list)  # the cases on real models' layers

    @classmethod
    def of(cls, finding: Finding, examined: Examined) -> "Group":
        """Return a new group. It has no form if no control ran, or if the case is a capture."""
        signature = examined.signature
        group = cls(finding, [signature], {finding.original or finding.case}, examined.needs)
        if examined.controls and not finding.case.place_in_capture:
            needs = group.needed_conditions
            group.forms.append(Form(finding.case, finding.failure, needs, signature.simplest))
        if finding.original and table.has_layer(finding.original):
            group.on_models.append(finding.original)
        return group

    @property
    def needed_conditions(self) -> frozenset[Condition]:
        """The conditions that `needs` names."""
        return frozenset(x for x in self.signatures[0].conditions if x.name in self.needs)

    @property
    def has_no_conditions(self) -> bool:
        """Whether several of its cases were shrunk, and nothing was found that they depend on.

        The kernel then fails on any case, or at random, and shrinking more cases would not help.
        """
        return sum(each.alone for each in self.signatures) >= _TRIES_FOR_CONDITIONS

    def count(self, case: BaseCase) -> None:
        self.cases.add(case)
        self.finding.occurrences = len(self.cases)
        if table.has_layer(case):
            self.on_models.append(case)

    def absorb(self, variant: "Group") -> None:
        self.finding.entries += variant.finding.entries
        self.signatures += variant.signatures
        self.cases |= variant.cases
        self.controlled |= variant.controlled
        self.forms += variant.forms
        self.on_models += variant.on_models
        self.finding.occurrences = len(self.cases)
        self.finding.reach = None  # More models may reach the added form.

    def is_variant_of(self, major: "Group") -> bool:
        """Return whether this looks like the same mistake as `major`, and is no more general."""
        one, other = self.signatures[0], major.signatures[0]
        cause, theirs = self.finding.diagnosis.cause, major.finding.diagnosis.cause
        symptoms = SYMPTOMS[one.failure.code], SYMPTOMS[other.failure.code]
        if symptoms not in (("lse", "output"), (symptoms[1], symptoms[1])):
            return False
        if one.failure.location or other.failure.location:
            return self._fails_at_the_same_place(major) or self._has_the_same_bad_index(major)
        if self._miscalculates_like(major):
            return True
        if has_specific_cause(self.finding):
            return theirs in (cause, one.case.ECHOED_CAUSES.get(str(cause), cause))
        if one.alone:  # No condition is known that would set it apart.
            return cause in (None, theirs)
        # Shrinking keeps a length that it does not need, if it would otherwise reach this finding.
        needless = set(other.case.LENGTH_TRAITS) - set(major.needs)
        return not other.alone and other.without(needless).conditions <= one.conditions

    def _fails_at_the_same_place(self, major: "Group") -> bool:
        """Return whether both fail at one line of the source, or in one file with one cause."""
        line, lines = self.finding.failure.location, [x.failure.location for x in major.signatures]
        same_file = line.rpartition(":")[0] == lines[0].rpartition(":")[0]
        same_cause = self.finding.diagnosis.cause == major.finding.diagnosis.cause
        return line in lines or (same_file and same_cause and has_specific_cause(self.finding))

    def _has_the_same_bad_index(self, major: "Group") -> bool:
        """Return whether both go out of bounds under the same feature, such as a window.

        A wrong index for one feature shows at each line that uses the index, in each kernel.
        """
        one, other = self.signatures[0], major.signatures[0]
        return (
            one.failure.code == other.failure.code == "out-of-bounds"
            and not other.case.features.isdisjoint(major.needs)
            and major.needed_conditions <= one.conditions
        )

    def _miscalculates_like(self, major: "Group") -> bool:
        """Return whether `major` fails only on some numbers, and this may be the same fault.

        One rounding or underflow shows on many kinds of numbers, and at other lengths on each. So
        only the settings that it needs identify it, unless a known mistake explains it.
        """
        one, other = self.signatures[0], major.signatures[0]
        unexplained = (None, "precision", *one.case.EXTREME_INPUTS, *one.case.features)
        causes = {self.finding.diagnosis.cause, major.finding.diagnosis.cause}
        settings = major.needed_conditions & other.for_any_lengths_and_inputs().conditions
        return (
            "inputs" in major.needs
            and causes.issubset(unexplained)
            and (bool(settings) or causes == {"precision"})
            and settings <= one.conditions
        )
