"""Cases that are drawn one layer at a time, for an open-ended search and for compiling."""

from collections import Counter
from typing import Any

from kvgate.core.choices import SIMPLEST, Choices
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.search.steps import adapted, simplest_layers
from kvgate.properties.spec.capabilities import BaseCapabilities


def layers(c: BaseCapabilities, count: int, seed: str) -> list[Any]:
    """Return up to `count` different layers. Every fourth has the sizes of a served model."""
    choices, drawing = Choices.seeded(seed), operations.drawing_for(c)
    count = count if simplest_layers(c) else 0
    return list(dict.fromkeys(drawing.layer(choices, c, usual=n % 4 == 3) for n in range(count)))


def steps(
    tested: BackendUnderTest, layer: Any, properties: list[str], count: int, seed: str
) -> list[Any]:
    c, choices, gpu = tested.capabilities, Choices.seeded(seed), tested.device != "cpu"
    suited = [name for name in properties if operations.property_named(name).suits(layer)]
    cases = operations.drawing_for(c).explored(choices, layer, c, suited, count, gpu)
    return list(dict.fromkeys(cases))


def for_compiling(tested: BackendUnderTest, count: int) -> tuple[list[Any], Counter[str]]:
    """Return steps that reach a target's kernels, and the reasons for which it refused layers.

    The steps are for the `count` layers that between them have the most different settings.
    """
    c, covered, steps = tested.capabilities, set[object](), list[Any]()
    drawing = operations.drawing_for(c)
    reasons = {layer: tested.refusal(layer) for layer in layers(c, 400, "compile")}
    drawn = [layer for layer, reason in reasons.items() if not reason]
    for _ in range(min(count, len(drawn))):
        layer = max(drawn, key=lambda layer: len(drawing.compile_facts(layer, c) - covered))
        covered |= drawing.compile_facts(layer, c)
        drawn.remove(layer)
        # Decodes come alone, and beside a prefill.
        for seqs in ([(1, 700), (1, 9)], [(1, 700), (130, 140)]):
            steps.append(layer.but(seqs=adapted(seqs, layer, c)))
    cases = []
    for operation in operations.declarable_in(c):
        recipe = operation.properties[0]
        if not operations.why_not(tested.backend, recipe.name):
            plain = (drawing.plain(SIMPLEST, x, c, recipe.name) for x in steps if recipe.suits(x))
            own = [recipe.fit(SIMPLEST, case, c) for case in plain]
            cases += own[:4:2] if operation.is_a_feature else own
    cases = [case for case in cases if not (case.contradiction() or tested.refusal(case))]
    return cases, Counter(filter(None, reasons.values()))
