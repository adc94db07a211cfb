"""Cases drawn a layer at a time, for an open-ended search and for compiling."""

from collections import Counter
from itertools import islice

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.properties.checks.registry import PROPERTIES
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention import sizes
from kvgate.properties.ops.attention.backend import why_not
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.strategies import drawing, serving_sizes
from kvgate.properties.search import suite

_EFFORTS = {False: (20, 40, 160), True: (20, 40, 40, 100, 400)}  # by whether the device is a GPU


def layers(capabilities: Capabilities, count: int, seed: str) -> list[Case]:
    choices = Choices.seeded(seed)
    count = count if drawing.simplest_layers(capabilities) else 0
    return list(
        dict.fromkeys(drawing.layer(choices, capabilities, n % 4 == 3) for n in range(count))
    )


def steps(
    tested: BackendUnderTest, layer: Case, properties: list[str], count: int, seed: str
) -> list[Case]:
    c, efforts = tested.capabilities, _EFFORTS[tested.device != "cpu"]
    choices, suited = Choices.seeded(seed), [n for n in properties if PROPERTIES[n].suits(layer)]
    weighted = drawing.weighted(name for name in suited if name != "life_cycle")
    cases = [
        serving_sizes.small_step(choices, layer, c)
        if (name := choices.pick(weighted)) == "serving_sizes"
        else drawing.step(choices, layer, c, name, choices.pick(efforts))
        for _ in range(count if weighted else 0)
    ]
    if "serving_sizes" in suited and tested.device != "cpu" and layer.window:
        cases += serving_sizes.windowed_steps(choices, [layer], c, serving_sizes.CPU, 1)
        cases += serving_sizes.steps_at_the_window(choices, [layer], c, serving_sizes.CPU)
    if "life_cycle" in suited:
        cases.append(suite.script(choices, [layer], c, efforts[1]))
    return list(dict.fromkeys(cases))


def for_compiling(tested: BackendUnderTest, count: int) -> tuple[list[Case], Counter[str]]:
    """Steps that reach a target's kernels, for `count` layers that between them have the most.

    Large heads come first, since they need the most shared memory. Refusals are counted too.
    """
    c, covered, cases = tested.capabilities, set[object](), list[Case]()

    def facts(layer: Case) -> set[object]:
        largest = max(sizes.head_sizes(c)) <= layer.head_size
        kinds = layer.attn_type, layer.kv_dtype, layer.layout, layer.head_size.bit_length()
        splits = layer.window is None and layer.chunk is None  # few keys are never split
        hardest = [(n, x) for n in range(3) for x in (layer.dtype, layer.quantized) if largest]
        return {*enumerate((*kinds, splits)), *layer.features, layer.dtype, *hardest}

    reasons = {layer: tested.refusal(layer) for layer in layers(c, 400, "compile")}
    drawn = [layer for layer, reason in reasons.items() if not reason]
    for _ in range(min(count, len(drawn))):
        layer = max(drawn, key=lambda layer: len(facts(layer) - covered))
        covered |= facts(layer)
        drawn.remove(layer)
        # Decodes alone, and beside a prefill.
        for seqs in ([(1, 700), (1, 9)], [(1, 700), (130, 140)]):
            cases.append(layer.but(seqs=drawing.adapted(seqs, layer, c)))
    for name in ("write", *vocabulary.OPERATIONS):
        suited = (x.but(property=name, inputs="randn") for x in cases if PROPERTIES[name].suits(x))
        cases += list(islice(suited, 0, None if name == "write" else 4, 2))
    cases = [case for case in cases if not why_not(tested.backend, case.property)]
    cases = [case for case in cases if not (case.contradiction() or tested.refusal(case))]
    return cases, Counter(filter(None, reasons.values()))
