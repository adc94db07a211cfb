"""How cases are drawn for attention, and for the operations that share its capabilities."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kvgate.core.choices import Choices
from kvgate.properties import operations
from kvgate.properties.search import steps, suite
from kvgate.properties.search.drawing import Drawing, Profile, Template

from ..capabilities import Capabilities
from ..case import Case
from . import drawing, probes, serving, serving_sizes, steered, sweeps, templates
from .edges import full_gpu

_SCRIPTS_PER_KEPT = 6


class PagedDrawing(Drawing):
    each_simplest_layer = staticmethod(drawing.each_simplest_layer)
    layer = staticmethod(drawing.layer)
    fits = staticmethod(templates.fits)
    steered = staticmethod(steered.cases)
    sweeps = staticmethod(sweeps.cases)
    probes = staticmethod(probes.probes)

    def facts(self, layer: Case) -> list[object]:
        fields = (*layer.VALUES, "kv_heads", "causal", "layout")
        return [*((name, getattr(layer, name)) for name in fields), *sorted(layer.features)]

    def compile_facts(self, layer: Case, c: Capabilities) -> set[object]:
        """The largest heads count several times over, since they need the most shared memory."""
        is_largest = max(c.values("head_size")) <= layer.head_size
        splits = layer.window is None and layer.chunk is None  # Kernels do not split so few keys.
        kinds = layer.attn_type, layer.kv_dtype, layer.layout, layer.head_size.bit_length(), splits
        hardest = [(n, x) for n in range(3) for x in (layer.dtype, layer.quantized) if is_largest]
        return {*enumerate(kinds), *layer.features, layer.dtype, *hardest}

    def units(self, layer: Case) -> tuple[Sequence[int], Sequence[int]]:
        keys = [*steps.TILES, *[layer.page_size] * 4, *[layer.window or layer.page_size] * 2]
        if layer.topk:
            keys += [layer.topk * layer.topk_block] * 4
        if layer.cp_ranks > 1:
            keys += [layer.cp_ranks * n for n in (layer.cp_interleave, layer.page_size)] * 2
        return [max(1, tile // layer.gqa_ratio) for tile in steps.TILES[1:5]], keys

    def nearest_lengths(
        self, queries: int, keys: int, layer: Case, most_queries: int | None
    ) -> tuple[int, int]:
        if layer.paged:
            return super().nearest_lengths(queries, keys, layer, most_queries)
        length = min(queries if queries > 1 else keys, 520, most_queries or 520)
        return length, length

    def step_settings(
        self, choices: Choices, layer: Case, c: Capabilities, inputs: Sequence[str]
    ) -> dict[str, Any]:
        unusable = {"near_cap": not layer.softcap, "loud_sinks": not layer.sinks}
        return {
            "inputs": choices.pick([name for name in inputs if not unusable.get(name)]),
            "scale": choices.pick(c.scales_among((None, None, 1.0, 0.05, 0.3))),
            **drawing.cache_scales(choices, layer),
            "padding": choices.pick((0, 0, 1, 3, 17)),
            "cached": layer.attn_type == "encoder_decoder" and choices.sometimes(2),
        }

    def further_hazards(
        self, choices: Choices, case: Case, some: Callable[[str, int], set[str]]
    ) -> set[str]:
        chosen = some("indices", 3) if case.topk and not choices.sometimes(4) else set()
        return chosen | ({"shuffled_pages"} if case.paged and not choices.sometimes(5) else set())

    def step(
        self, choices: Choices, layer: Case, c: Capabilities, property: str, effort: int
    ) -> Case:
        if property == "life_cycle":
            return serving.life_cycle(choices, layer, c)
        if property == "serving_sizes":
            return serving_sizes.small_step(choices, layer, c)
        return steps.step(choices, layer, c, property, effort)

    def example(
        self, choices: Choices, layer: Case, c: Capabilities, property: str, gpu: bool
    ) -> Case:
        if property == "serving_sizes":
            # These take more choices than Hypothesis has room for, so they follow from one seed.
            own = Choices.seeded(str(choices.integer(0, 2**16)))
            large = serving_sizes.of_layer(own, layer, c, gpu)
            swept = sweeps.of_layer(own, layer, c, gpu)
            return choices.pick([serving_sizes.small_step(own, layer, c), *large, *swept])
        if property != "life_cycle" and choices.sometimes(2):
            return serving_sizes.longer_step(choices, layer, c, property, gpu)
        return super().example(choices, layer, c, property, gpu)

    def drawn(
        self,
        choices: Choices,
        c: Capabilities,
        property: str,
        profile: Profile,
        layers: Callable[..., Any],
    ) -> list[Case]:
        recipe = operations.property_named(property)
        count = recipe.cases * profile.repeats
        if property == "serving_sizes":
            usual = itertools.islice(itertools.cycle(layers(usual=True)), count)
            return [serving_sizes.small_step(choices, layer, c) for layer in usual]
        if property == "life_cycle":
            suited = choices.shuffled(filter(recipe.suits, layers()))
            return [
                _script(choices, suited, c, profile.effort) for _ in range(count if suited else 0)
            ]
        cases = super().drawn(choices, c, property, profile, layers)
        if property == "plan":  # Kernels plan the most for the layers that servers have.
            for layer in layers(usual=True)[: len(cases) // 2]:
                small = serving_sizes.small_step(choices, layer, c)
                cases.insert(0, small.but(property=property, inputs=recipe.inputs[0]))
        return cases

    def explored(
        self,
        choices: Choices,
        layer: Case,
        c: Capabilities,
        properties: list[str],
        count: int,
        gpu: bool,
    ) -> list[Case]:
        single_steps = [name for name in properties if name != "life_cycle"]
        cases = super().explored(choices, layer, c, single_steps, count, gpu)
        if "serving_sizes" in properties and gpu:
            cases += sweeps.of_layer(choices, layer, c, gpu)
            if layer.window:
                cases += serving_sizes.windowed_steps(choices, [layer], c, serving_sizes.CPU, 1)
        if "life_cycle" in properties:
            cases.append(_script(choices, [layer], c, 40))
        return cases

    def large(
        self, c: Capabilities, interpreted: bool, property: str, profile: Profile, seed: int
    ) -> list[Case]:
        if property == "life_cycle":
            layers = suite.layers(c, profile, f"{seed} 0")
            choices, longest = Choices.seeded(f"{seed} crossing"), 600 if interpreted else 4100
            return list(serving.across_declared_sizes(choices, layers, c, longest))
        return serving_sizes.cases(c, interpreted, property, profile, seed)

    def on_new_path(self, choices: Choices, case: Case, c: Capabilities) -> Iterator[Case]:
        yield from super().on_new_path(choices, case, c)
        if case.against_the_oracle:
            yield from serving.across(choices, case.without_step(), c, case.max_seq_len)

    def edges(self, c: Capabilities, property: str, gpu: bool) -> Iterator[Template]:
        return full_gpu(c) if gpu else iter(())

    def plain(self, choices: Choices, layer: Case, c: Capabilities, property: str) -> Case:
        if property == "life_cycle":
            return serving.life_cycle(choices, layer, c)
        return drawing.with_fine_int8_scales(super().plain(choices, layer, c, property))


def _script(choices: Choices, layers: list[Case], c: Capabilities, effort: int) -> Case:
    """Draw a few life cycles, and return an affordable one with the most kinds of lines."""
    drawn = (serving.life_cycle(choices, choices.pick(layers), c) for _ in range(_SCRIPTS_PER_KEPT))
    return min(drawn, key=lambda x: (max(x.effort, 3 * effort), -len({s[:2] for s in x.script})))
