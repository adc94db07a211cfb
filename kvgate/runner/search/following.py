"""Steer cases to both sides of each comparison of sizes that the target's own code makes.

The search goes in rounds. A goal is a side of a comparison that no case has been on. For each goal,
the search takes the case that came closest, and changes one of its sizes by as much as should close
the gap. A condition that is reached only through another becomes a goal in a later round.

A path may also depend on what no comparison of sizes shows, such as a feature being off. So a case
that finds a new path is varied in those ways too.
"""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from kvgate.core.comparisons import Comparison, Site
from kvgate.properties.search.budget import Budget
from kvgate.properties.spec import resizing
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest, traits

_SIDES = (1, -1, 0)
_TRIES = 6  # A goal is given up after this many rounds that had a case for it.
_CASES_PER_TRY = 2
_VARIATION_ONE_IN = 4  # A variation may take one part in so many of the budget that is left.
_ENOUGH_TO_TELL = 8  # Operands that were the same in this many cases do not depend on the sizes.


class Goal(NamedTuple):
    site: Site
    side: int
    is_new_outcome: bool  # Otherwise only the very edge of a condition is untried.

    @property
    def one_in(self) -> int:
        """A case for this goal may take one part in so many of the budget that is left."""
        if not self.is_new_outcome:
            return 40
        return 2 if self.site.relation else 12


class Follower:
    def __init__(self, budget: Budget, simplest: Simplest) -> None:
        self._left, self._simplest = budget, simplest
        self._made: dict[BaseCase, dict[Site, Comparison]] = {}  # each site's closest operands
        self._reached: dict[Site, list[BaseCase]] = defaultdict(list)
        self._sides: dict[Site, set[int]] = defaultdict(set)
        self._given: set[BaseCase] = set()
        self._tries = Counter[tuple[Site, int]]()
        self._probed: dict[Goal, BaseCase] = {}  # the case that a goal's last probes came from
        self.opened: list[BaseCase] = []  # the steered cases that gave a condition a new outcome

    def learn(self, case: BaseCase, comparisons: Iterable[Comparison]) -> None:
        """Take note of the comparisons that the target made on a case."""
        made, is_new = self._made.setdefault(case, {}), False
        for each in comparisons:
            site, sides = each.site, self._sides[each.site]
            if site.relation and sides:
                is_new |= _outcome(site, each.side) not in {_outcome(site, x) for x in sides}
            sides.add(each.side)
            if abs(each.gap) <= abs(made.get(site, each).gap):
                made[site] = each
        for site in made:
            self._reached[site].append(case)
        if is_new and case in self._given:
            self.opened.append(case)

    def next_cases(self, accepted: Callable[[list[BaseCase]], list[BaseCase]]) -> list[BaseCase]:
        """Return the next round's cases. `accepted` returns those that the target takes."""
        goals = sorted(self._goals(), key=lambda goal: (goal.one_in, goal))
        proposed = {goal: self._proposals(goal) for goal in goals}
        probes = {goal: self._probes_for(goal) for goal in goals}
        possible = (
            case
            for goal in goals
            for case in itertools.chain(*proposed[goal], probes[goal])
            if self._is_possible(case, goal.one_in)
        )
        varied = [
            case
            for opened in self.opened
            for case in _variations(opened, self._simplest)
            if self._is_possible(case, _VARIATION_ONE_IN)
        ]
        usable = set(accepted(list(dict.fromkeys([*possible, *varied]))))
        chosen = self._give(filter(usable.__contains__, varied), _VARIATION_ONE_IN)
        for goal in goals:
            best = next(filter(usable.intersection, proposed[goal]), [])
            cheapest = sorted(filter(usable.__contains__, best), key=lambda case: case.effort)
            wanted = _CASES_PER_TRY if goal.is_new_outcome else 1
            cases = cheapest[:wanted] or list(filter(usable.__contains__, probes[goal]))
            self._tries[goal.site, goal.side] += bool(cases)
            chosen += self._give(cases, goal.one_in)
        return chosen

    def _give(self, cases: Iterable[BaseCase], one_in: int) -> list[BaseCase]:
        """Return the new cases that the budget affords, and charge it for them."""
        given = []
        for case in cases:
            if self._is_possible(case, one_in):
                self._left = self._left.after(case)
                self._given.add(case)
                given.append(case)
        return given

    def never_met(self) -> list[str]:
        """Return each condition that depends on the sizes, and always had the same outcome."""
        outcomes: dict[tuple[str, str], set[bool]] = defaultdict(set)
        for site, sides in self._sides.items():
            if site.relation and self._has_varied(site):
                outcomes[site.place, site.text] |= {_outcome(site, side) for side in sides}
        return [f"{at}: {text}" for (at, text), seen in sorted(outcomes.items()) if len(seen) == 1]

    def _is_possible(self, case: BaseCase, one_in: int) -> bool:
        is_new = case not in self._given and case not in self._made
        return is_new and self._left.affords(case, one_in) and not case.contradiction()

    def _has_varied(self, site: Site) -> bool:
        return len({self._made[case][site].gap for case in self._reached[site]}) > 1

    def _is_constant(self, site: Site) -> bool:
        return len(self._reached[site]) >= _ENOUGH_TO_TELL and not self._has_varied(site)

    def _goals(self) -> Iterator[Goal]:
        for site, sides in self._sides.items():
            seen = {_outcome(site, side) for side in sides}
            for side in _SIDES:
                is_new = _outcome(site, side) not in seen
                is_edge = side not in sides and site.relation not in ("eq", "ne")
                if (is_new or is_edge) and self._tries[site, side] < _TRIES:
                    yield Goal(site, side, is_new and bool(site.relation or side))

    def _proposals(self, goal: Goal) -> list[list[BaseCase]]:
        """Return groups of cases for a goal. Those that are likeliest to reach it come first."""

        def distance(case: BaseCase) -> tuple[int, int]:
            return abs(self._made[case][goal.site].gap - goal.side), case.effort

        # The cheapest case may take a shorter way than the closest, or leave room for a long one.
        reached = self._reached[goal.site]
        closest, cheapest = min(reached, key=distance), min(reached, key=lambda case: case.effort)
        guesses: dict[tuple[int, bool], list[BaseCase]] = defaultdict(list)
        for parent in dict.fromkeys([closest, cheapest]):
            for rank, case in self._by_products(goal, parent):
                guesses[rank].append(case)
        groups = [guesses[rank] for rank in sorted(guesses)]
        if self._is_constant(goal.site):
            return groups
        # A probe usually comes closer than its parent, but only the parent has probes to compare.
        parents = [self._probed.get(goal, closest), closest]
        self._probed[goal] = closest
        return [*groups, [case for x in parents for case in self._by_slopes(goal, x)]]

    def _probes_for(self, goal: Goal) -> list[BaseCase]:
        """Return cases that would show which sizes move a goal, for use if no guess is left."""
        is_worth_it = goal.is_new_outcome and not self._is_constant(goal.site)
        return list(_probes(self._probed[goal]).values()) if is_worth_it else []

    def _by_slopes(self, goal: Goal, parent: BaseCase) -> Iterator[BaseCase]:
        """Yield a solution for each size whose probe moved the gap, as if it moved it evenly."""
        gap, sizes = self._made[parent][goal.site].gap, resizing.sizes(parent)
        for name, probe in _probes(parent).items():
            moved = self._made.get(probe, {}).get(goal.site)
            if moved and moved.gap != gap:
                slope = Fraction(moved.gap - gap, resizing.sizes(probe)[name] - sizes[name])
                yield from _resized(parent, name, sizes[name] + (goal.side - gap) / slope)

    def _by_products(
        self, goal: Goal, parent: BaseCase
    ) -> Iterator[tuple[tuple[int, bool], BaseCase]]:
        """Yield solutions for an operand that has always been in proportion to one or two sizes.

        A few cases fit many such guesses, so each solution has a rank: the simpler guess is first.
        """
        site, sizes = goal.site, resizing.sizes(parent)
        here, reached = self._made[parent][site], self._reached[site]
        # A new layer may have to be compiled, which only a new outcome is worth.
        free = sizes if goal.is_new_outcome else resizing.of_the_step(parent)
        factors = [*itertools.combinations(sizes, 1), *itertools.combinations(sizes, 2)]
        wanted = {"left": here.right + goal.side, "right": here.left - goal.side}
        for operand, target in wanted.items():
            values = {case: getattr(self._made[case][site], operand) for case in reached}
            value, has_varied = values[parent], len({*values.values()}) > 1
            for names in factors if value else ():
                is_equal = value == math.prod(sizes[name] for name in names)
                is_plausible = has_varied or (is_equal and len(names) == 1)
                if is_plausible and _in_proportion(values, names):
                    for name in filter(free.__contains__, names):
                        size = Fraction(sizes[name] * target, value)
                        for each in (size, *self._declared_beyond(goal, name, sizes[name], size)):
                            for case in _resized(parent, name, each):
                                yield (len(names), not is_equal), case

    def _declared_beyond(self, goal: Goal, name: str, old: int, new: Fraction) -> list[Fraction]:
        """Return the first declared size past `new`, as the target may not take `new` itself."""
        declared = self._simplest[name] if goal.side and name in dict(self._simplest.fields) else ()
        beyond = [Fraction(size) for size in declared if (size - new) * (new - old) > 0]
        return sorted(beyond, key=lambda size: abs(size - new))[:1]


def _variations(case: BaseCase, simplest: Simplest) -> Iterator[BaseCase]:
    """Yield a case's longest sequence twice: on its own layer, and with no feature to spare."""
    pair = case.but(seqs=[max(case.seqs, key=lambda seq: seq[1])] * 2)
    yield pair
    while plainer := [x.without for x in traits(pair, simplest) if _keeps_sizes(pair, x.without)]:
        pair = plainer[0]
    yield pair


def _keeps_sizes(case: BaseCase, plainer: BaseCase) -> bool:
    """Return whether each size that the plainer case still has is as it was."""
    is_same_step = (plainer.property, plainer.seqs) == (case.property, case.seqs)
    return is_same_step and resizing.sizes(plainer).items() <= resizing.sizes(case).items()


def _probes(case: BaseCase) -> dict[str, BaseCase]:
    """Return, for each size of the step, the case with that size about doubled."""
    sizes = resizing.of_the_step(case).items()
    return {name: x for name, size in sizes for x in _resized(case, name, Fraction(2 * size + 1))}


def _outcome(site: Site, side: int) -> bool:
    """Return whether a condition holds on one side. A division or a min is taken as `>`."""
    return bool(getattr(operator, site.relation or "gt")(side, 0))


def _in_proportion(values: dict[BaseCase, int], names: tuple[str, ...]) -> bool:
    """Return whether each case's value is the same multiple of the product of these sizes."""
    ratios = set()
    for case, value in values.items():
        sizes = resizing.sizes(case)
        product = math.prod(sizes.get(name, 0) for name in names)
        if not product:
            return False
        ratios.add(Fraction(value, product))
        if len(ratios) > 1:
            return False
    return True


def _resized(case: BaseCase, name: str, size: Fraction) -> Iterator[BaseCase]:
    """Yield the case with a size rounded away from its old value, if a case can have that size."""
    whole = math.ceil(size) if size > resizing.sizes(case)[name] else math.floor(size)
    try:
        yield resizing.resized(case, name, whole)
    except ValueError:
        return
