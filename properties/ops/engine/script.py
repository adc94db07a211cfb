"""Write a failing trace as a program that needs only the engine."""

import inspect
import re
from types import ModuleType

from ..attention.judge.tolerance import row_tolerance
from . import blanking, buffers, model
from .backend import Workload
from .diagnosis import WrongRow
from .leeway import Leeway

_INTRODUCTION = '''"""Serve requests with a tiny model, and compare each step with plain attention.

Run this file with Python, on a GPU that the engine supports. It raises at the first wrong step.
To see what is served, search for "requests = [" and "flags = [". The checks come last.
"""
'''
_CHECKS = '''

def attention(number, histories):
    """Return a layer's right output for every token of a request, as [tokens, heads, size]."""
    layer = model.layers[number]
    query, key, value = (x.double().transpose(0, 1) for x in model.project(number, histories))
    key, value = (x.repeat_interleave(layer["gqa_ratio"], 0) for x in (key, value))
    scores = query @ key.mT * layer["head_size"] ** -0.5
    position = torch.arange(len(histories))
    distance = position[:, None] - position
    visible = (distance >= 0) & (distance < (layer["window"] or len(histories)))
    if layer["chunk"]:
        visible &= position[:, None] // layer["chunk"] == position // layer["chunk"]
    if layer["softcap"]:
        scores = layer["softcap"] * torch.tanh(scores / layer["softcap"])
    if layer["alibi"]:
        scores -= model.by_head(number, "alibi")[:, None, None] * distance
    weights = scores.exp() * visible
    sinks = model.by_head(number, "sinks").exp()[:, None, None] if layer["sinks"] else 0
    return (weights @ value / (weights.sum(-1, keepdim=True) + sinks)).transpose(0, 1)


answers, preempted, runs_after_abort = {}, set(), [0] * len(model.requests)
for number, step in enumerate(steps):
    assert number < MOST_STEPS, "the engine has stalled"
    preempted.update(step.preempted)
    for chunk in step.chunks:
        request, first = model.requests[chunk.request], chunk.positions[0]
        place = f"step {number}, request {chunk.request}"
        print(f"{place}: positions {first} to {chunk.positions[-1]}")
        last_known = len(request.prompt + answers.get(chunk.request, [])) - 1
        recomputes = chunk.request in preempted and chunk.positions[-1] < last_known
        is_aborted = request.aborted is not None and number >= request.aborted
        if is_aborted and not (recomputes and RUNS_AFTER_ABORT):
            runs_after_abort[chunk.request] += 1
        assert runs_after_abort[chunk.request] <= RUNS_AFTER_ABORT, f"{place}: it was aborted"
        end = first + len(chunk.tokens)
        assert chunk.positions == list(range(first, end)), f"{place}: wrong positions"
        certain = request.text(min(end, max(len(request.prompt), first + 1, end - DRAFTS)))[first:]
        assert chunk.tokens[: len(certain)] == certain, f"{place}: wrong tokens, {chunk.tokens}"
        for layer, call in enumerate(step.layers):
            right = attention(layer, model.histories(chunk))[first:]
            error = ((call.output[chunk.rows] - right).norm(dim=-1) / right.norm(dim=-1)).max()
            assert error < TOLERANCE, f"{place}, layer {layer}: attention is off by {error:.0%}"
    answers |= step.answers
for number, request in enumerate(model.requests):
    got = answers.get(number, [])
    right = request.answer if request.aborted is None else request.answer[: len(got)]
    assert got == right, f"request {number} was answered {got}, not {right}"
print("every token attended to its own history, and every answer is right")
'''


def definitions(*modules: ModuleType) -> str:
    """Return the source of these modules as one text, without their imports from kvgate."""
    sources = "\n\n".join(map(inspect.getsource, modules))
    return re.sub(r"from kvgate\S* import (\([^)]*\)|.*)\n", "", sources)


def program(source: str, engine: str, flags: list[str]) -> str:
    """Return a backend's program, from source that defines `start` and `serve` for its engine."""
    lines = "".join(f"    {flag!r},\n" for flag in flags)
    settings = f"# Found in {engine}.\nflags = [\n{lines}]"
    return f"{source}\n\n{settings}\nsteps = serve(start(model, flags), model)\n"


def script(workload: Workload, program: str, wrong: WrongRow | None, allowed: Leeway) -> str | None:
    """Return the program, or None if the error is too slight for the program's plain tolerance."""
    case, ideal = workload.case, workload.model
    tolerance = row_tolerance(wrong.observed.roundoff) if wrong else 0.25
    if wrong and wrong.relative_error() <= tolerance:
        return None
    layers, requests = (
        "".join(f"    {x!r},\n" for x in xs) for xs in (ideal.layers, ideal.requests)
    )
    most_steps = max(plan.arrives for plan in case.plans) + 100 + 4 * case.keys
    trace = (
        f"layers = [\n{layers}]\nrequests = [\n{requests}]\n"
        f"model = IdealModel(layers, requests, {case.dtype!r}, seed={case.seed})\n"
        f"TOLERANCE, DRAFTS, MOST_STEPS = {tolerance:g}, {case.drafts}, {most_steps}\n"
        f"RUNS_AFTER_ABORT = {allowed.runs_after_abort}\n"
    )
    shared = definitions(model, buffers, blanking)
    return "\n\n".join([_INTRODUCTION, shared, trace, program]) + _CHECKS
