"""Check that one plan serves every layer and every replay, whatever was planned before it."""

import dataclasses

from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement

from ..case import Case
from ..inputs.build import build
from .graphs import captured
from .step import Step

_LAYERS, _REPLAYS = 3, 2


def serves_every_layer(tested: BackendUnderTest, case: Case) -> Judgement:
    # Another batch goes first, and leaves its numbers in any scratch memory.
    seqs = [(q, n + (n // 2 + 3 if case.paged and n else 0)) for q, n in reversed(case.seqs)]
    other = case.but(seqs=[*seqs, seqs[0]], inputs="mean_v", seed=case.seed + _LAYERS)
    if not (other.contradiction() or tested.refusal(other)):
        _planned(Step(tested, other)).run()

    first = step = _planned(Step(tested, case))
    result = first.run().judge()
    for layer in range(1, _LAYERS):
        if not result.failures:
            step = _next_layer(first, layer)
            result.include(step.run().judge().saying(f"in layer {layer} of one plan"))
    if result.failures or tested.device == "cpu" or "cuda_graph" not in first.capabilities.features:
        return result

    step = _next_layer(first, _LAYERS)
    replay = captured(step)
    for number in range(_REPLAYS):
        if not result.failures:
            judged = step.run_fused(replay).judge()
            result.include(judged.saying(f"in replay {number} of one plan"))
    return result


def _planned(step: Step) -> Step:
    batch = step.placed.batch

    def keep(plan: object) -> None:
        batch.plan = plan

    step.watch("plan", lambda: step.tested.backend.plan(batch), keep)
    return step


def _next_layer(first: Step, layer: int) -> Step:
    """Return a step with the first's plan, lengths, pages and masks, but with other numbers."""
    other = build(first.case.but(seed=first.case.seed + layer))
    pairs = zip(other.sequences, first.problem.sequences, strict=True)
    sequences = [dataclasses.replace(new, options=old.options) for new, old in pairs]
    step = Step(first.tested, first.case, dataclasses.replace(other, sequences=sequences))
    step.placed.batch.plan = first.placed.batch.plan
    return step
