"""How the cases of one kind of capabilities are drawn. An operation overrides only what differs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kvgate.core.choices import SIMPLEST, Choices
from kvgate.core.launches import Trace
from kvgate.properties import operations
from kvgate.properties.search import steps
from kvgate.properties.spec import resizing

Template = dict[str, Any]  # the fields of an edge case, before it is fitted to a backend

EXAMPLE_EFFORT = 160  # The interpreter takes about a tenth of a second for such a step.


class Profile(NamedTuple):
    layers: int  # Each costs a compilation on a GPU.
    repeats: int  # Each property's number of cases is multiplied by this.
    effort: int  # the most that a drawn case may cost
    gpu: bool = False


def _is_light(layer: Any) -> bool:
    """Return whether a short prompt on this layer is cheap, so that a long one may be afforded."""
    prompt = layer.but(seqs=[(32, 32)])
    return bool(prompt.effort <= 16 and prompt.elements <= 2**16)


class Drawing:
    # Layers.

    def each_simplest_layer(self, c: Any) -> Iterator[Any]:
        """Yield the simplest declared layer of each kind. By default there is one kind."""
        required, fields = dict.fromkeys(c.requires, True), c.CASE.VALUES
        combinations = itertools.product(*map(c.values, fields))
        layers = (
            c.CASE.unvalidated(dict(zip(fields, x, strict=True)) | required) for x in combinations
        )
        return itertools.islice((layer for layer in layers if steps.declared(layer, c)), 1)

    def layer(self, choices: Choices, c: Any, usual: bool = False) -> Any:
        """Return a declared layer. A `usual` one has the sizes of served models, where known."""
        layer = steps.simplest_layers(c)[0]
        for field, values in layer.VALUES.items():
            options = c.values(field)
            if not isinstance(values[0], str):
                given, every = getattr(c, f"{field}s", None), range(min(values), max(values) + 1)
                options = steps.usual_or_any(choices, options, given, every)
            layer = steps.varied(choices, layer, c, field, options)
        for feature in layer.feature_names():
            layer = steps.varied(choices, layer, c, feature, (False, True))
        return layer

    def facts(self, layer: Any) -> list[object]:
        """Return a layer's settings. A run crosses as many pairs of these as it can."""
        return [(name, value) for name, values in layer.settings().items() for value in values]

    def compile_facts(self, layer: Any, c: Any) -> set[object]:
        """Return the settings of a layer that are most worth a compilation for an absent GPU."""
        return set(self.facts(layer))

    # Steps.

    def units(self, layer: Any) -> tuple[Sequence[int], Sequence[int]]:
        """Return the numbers of queries, and of keys, at whose multiples kernels change course."""
        return (2, 4, *steps.TILES[:4]), (2, 4, *steps.TILES)

    def nearest_lengths(
        self, queries: int, keys: int, layer: Any, most_queries: int | None
    ) -> tuple[int, int]:
        queries = min(queries, most_queries or queries)
        return queries, max(keys, queries) if keys and layer.queries_are_keys else keys

    def step_settings(
        self, choices: Choices, layer: Any, c: Any, inputs: Sequence[str]
    ) -> dict[str, Any]:
        """Return the fields that may differ between the steps of one layer, but for the lengths."""
        return {"inputs": choices.pick(inputs), "padding": choices.pick((0, 0, 1, 3, 17))}

    def further_hazards(
        self, choices: Choices, case: Any, some: Callable[[str, int], set[str]]
    ) -> set[str]:
        """Return hazards beyond the usual draw. `some(kind, n)` picks up to n of one kind."""
        return some("nan", 2) if choices.sometimes(2) else set()

    def step(self, choices: Choices, layer: Any, c: Any, property: str, effort: int) -> Any:
        return steps.step(choices, layer, c, property, effort)

    def example(self, choices: Choices, layer: Any, c: Any, property: str, gpu: bool) -> Any:
        """Return a step for a Hypothesis test, which may be as large as the device can afford."""
        return self.step(choices, layer, c, property, EXAMPLE_EFFORT * (10 if gpu else 1))

    # The cases of a run.

    def drawn(
        self, choices: Choices, c: Any, property: str, profile: Profile, layers: Callable[..., Any]
    ) -> list[Any]:
        """Return a property's drawn cases. `layers(usual=False)` returns the run's layers."""
        recipe = operations.property_named(property)
        suited = choices.shuffled(filter(recipe.suits, layers()))
        in_turn = itertools.islice(itertools.cycle(suited), recipe.cases * profile.repeats)
        return [self.step(choices, layer, c, property, profile.effort) for layer in in_turn]

    def explored(
        self, choices: Choices, layer: Any, c: Any, properties: list[str], count: int, gpu: bool
    ) -> list[Any]:
        """Return cases of one layer, for a search that has no end."""
        weighted = steps.weighted(properties)
        efforts = (20, 40, 40, 100, 400) if gpu else (20, 40, 160)
        names = (choices.pick(weighted) for _ in range(count if weighted else 0))
        return [self.step(choices, layer, c, name, choices.pick(efforts)) for name in names]

    def edges(self, c: Any, property: str, gpu: bool) -> Iterator[Template]:
        """Yield each usual value, feature, hazard and kind of numbers alone, and large batches."""
        mixed = [(1, 70), (5, 37), (1, 0), (20, 20), (1, 1), (0, 9), (18, 150)]
        changes: list[Template] = [{x: value} for x in c.CASE.VALUES for value in c.values(x)]
        changes += [{feature: True} for feature in c.CASE.feature_names()]
        changes += [{"hazards": [name], "padding": 3} for name in c.CASE.HAZARDS]
        changes += [
            {"inputs": x} for x in operations.property_named(property).inputs or c.CASE.INPUTS
        ]
        changes += [
            {"seqs": [(1, 1 + seq % 19) for seq in range(520)]},
            {"seqs": [(1 + seq % 3, 3 + seq % 7) for seq in range(140)]},
            {"seqs": [(2100, 2100), (1, 2**16 + 18)]},
        ]
        return ({"property": property, "seqs": mixed} | change for change in changes)

    def staged(self, c: Any) -> dict[str, Any]:
        """Return each event that a pass requires to have happened, with a case that causes it."""
        return {}

    def fits(self, template: Template, c: Any, seed: int) -> Iterator[Any]:
        """Yield the cases that fit a template, the closest first."""
        for layer in steps.simplest_layers(c):
            case = layer.but(**template, seed=seed)
            case = case.but(seqs=steps.adapted(case.seqs, case, c))
            yield operations.property_named(case.property).fit(SIMPLEST, case, c)

    def plain(self, choices: Choices, layer: Any, c: Any, property: str) -> Any:
        """Return the layer as a case of a property, in the plainest form that can judge it."""
        inputs = operations.property_named(property).inputs or layer.INPUTS
        return layer.but(property=property, inputs=inputs[0])

    def steered(
        self, c: Any, traced: list[tuple[Any, Trace]], property: str, profile: Profile, seed: int
    ) -> Iterable[Any]:
        """Return cases on the edges of the tiles that kernels had in the cases `traced`."""
        return ()

    def starts(
        self, choices: Choices, c: Any, property: str, layers: list[Any], count: int
    ) -> Iterator[Any]:
        """Yield small steps on different layers, from which to follow the target's comparisons."""
        recipe, covered = operations.property_named(property), set[object]()
        suited = [*filter(recipe.suits, [*steps.simplest_layers(c), *layers])]
        suited = [*filter(_is_light, suited)] or suited[:1]
        for number in range(count if suited else 0):
            layer = max(suited, key=lambda each: len({*self.facts(each)} - covered))
            covered.update(self.facts(layer))
            if len(suited) > 1:
                suited.remove(layer)
            keys = choices.integer(20, 60)
            decode, chunk = (1, keys), (number + 3, keys + 20)
            # On every second layer, one of the batches has equal sequences.
            decodes = [decode, decode if number % 4 == 1 else (1, 11)]
            chunks = [chunk, chunk if number % 4 == 3 else (1, 13)]
            for seqs in (decodes, chunks, [(keys, keys)]):
                plain = self.plain(choices, layer, c, property)
                yield recipe.fit(choices, plain.but(seqs=steps.adapted(seqs, layer, c)), c)

    def on_new_path(self, choices: Choices, case: Any, c: Any) -> Iterator[Any]:
        """Yield other numbers and lengths for a case that took a path which no other had taken."""
        # A prompt stays a prompt. One key past an edge is alone in its page and in its tile.
        name = "most queries" if 2 * case.max_query_len > case.max_seq_len else "most keys"
        size, units = resizing.of_the_step(case)[name], (case.page_length or 1, steps.TILES[-1])
        past_an_edge = ((1 - case.max_seq_len) % unit for unit in units)
        for more in dict.fromkeys([*past_an_edge, choices.integer(2, 63)]):
            seqs = steps.adapted(resizing.resized(case, name, size + more).seqs, case, c)
            yield steps.with_lengths(choices, case.without_step(), c, case.property, seqs)

    def sweeps(
        self,
        c: Any,
        traced: list[tuple[Any, Trace]],
        opened: list[Any],
        profile: Profile,
        seed: int,
    ) -> Iterable[Any]:
        """Return cases that try every length in a range, on the paths that these cases took."""
        return ()

    def large(
        self, c: Any, interpreted: bool, property: str, profile: Profile, seed: int
    ) -> Iterable[Any]:
        """Return cases that are as large as the device can afford."""
        return ()

    def probes(self, c: Any, refuses: Callable[[Any], bool]) -> dict[str, tuple[Any, bool]]:
        """Return cases just outside what a backend takes, each with whether `refuses` says so."""
        found = {}
        for layer in steps.simplest_layers(c):
            for name in layer.feature_names():
                case = layer.but(seqs=steps.adapted([(6, 40), (1, 21)], layer, c), **{name: True})
                if not case.contradiction() and (c.reasons_against(case) or refuses(case)):
                    found[name] = case, refuses(case)
        return found
