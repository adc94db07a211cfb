"""What an engine declares decides its traces, its required events and its leeway."""

import dataclasses

import pytest

from kvgate import Case
from kvgate.core.choices import Choices
from kvgate.properties import operations
from kvgate.properties.ops.engine import events
from kvgate.properties.ops.engine.backend import Capabilities
from kvgate.properties.ops.engine.fitting import fitted
from kvgate.properties.ops.engine.parts import Layer
from kvgate.properties.ops.engine.referee import Referee
from tests.ops.engine.toy import Toy

ANY = Capabilities(features={"window", "cuda_graphs", "prefix_caching", "async_scheduling"})
LIMITS = {
    "sessions": False,
    "graph_modes": ("decodes",),
    "whole_page_chunks": True,
    "two_pools": True,
    "room_after_prompt": 7,
}
NARROW = dataclasses.replace(ANY, page_sizes=[1, 16], admits_with_headroom=True, **LIMITS)
DRAWING = operations.drawing_for(ANY)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"requests": [{}, {"resumes": True}]}, "sessions of several turns"),
        ({"cuda_graphs": "all"}, "cuda_graphs all"),
        ({"chunk_tokens": 17}, "whole pages as chunk_tokens"),
        ({"layers": [{"window": 5}, {"window": 6}]}, "one of windowed layer"),
        ({"layers": [{}, {"head_size": 64}]}, "one shape of full layer"),
        ({"spare_length": 5}, "exceed each prompt by 7"),
    ],
)
def test_a_trace_beyond_a_limit_is_refused_until_it_is_fitted(fields, reason):
    case = Case(property="history", seqs=[(3, 4), (9, 9)], **fields)
    assert not ANY.reasons_against(case) and fitted(case, ANY) == case
    assert reason in NARROW.reasons_against(case)[0]
    assert not NARROW.reasons_against(fitted(case, NARROW))


def test_every_drawn_trace_is_within_the_limits():
    choices = Choices.seeded("limits")
    layers = [DRAWING.layer(choices, NARROW) for _ in range(100)]
    cases = [DRAWING.step(choices, layer, NARROW, "history", 40) for layer in layers]
    assert {case.page_size for case in cases} == {1, 16}
    assert not any(case.contradiction() or NARROW.reasons_against(case) for case in cases)


@pytest.mark.parametrize(
    ("frees", "layers", "is_required"),
    [
        ("always", (Layer(window=5),), True),
        ("beside full layers", (Layer(window=5),), False),
        ("beside full layers", (Layer(window=5), Layer()), True),
        ("beside full layers", (), True),
        ("never", (), False),
    ],
)
def test_a_freed_window_is_required_only_if_it_can_happen(frees, layers, is_required):
    c = dataclasses.replace(ANY, frees_behind_windows=frees, layers=layers)
    assert (events.PAGE_LEFT_WINDOW in DRAWING.staged(c)) == is_required


@pytest.mark.parametrize(
    ("late_aborts", "is_async", "wrong_step"), [(False, True, 2), (True, False, 3), (True, True, 4)]
)
def test_an_aborted_request_may_run_only_until_its_result_is_read(
    late_aborts, is_async, wrong_step
):
    trace = {"seqs": [(3, 9)], "requests": [{"aborted_after": 2}], "async_scheduling": is_async}
    case = Case(property="history", **trace)
    workload = operations.of(case).build(case)
    referee = Referee(workload, Capabilities(late_aborts=late_aborts))
    for number, step in enumerate(Toy().serve(workload)):
        referee.see(number, step)
    assert referee.result.failures[0].message.startswith(f"step {wrong_step}, request 0: the model")
    assert events.PREFIX_HIT not in referee.result.events


@pytest.mark.parametrize(("late_aborts", "codes"), [(True, []), (False, ["wrong-input"])])
def test_only_a_late_abort_lets_a_preempted_request_be_computed_again(late_aborts, codes):
    case = Case(property="history", seqs=[(3, 9)], requests=[{"aborted_after": 2}])
    workload = operations.of(case).build(case)
    referee = Referee(workload, Capabilities(late_aborts=late_aborts))
    prefill, decode, last, *_ = Toy().serve(workload)
    again = [step._replace(answers={}, preempted=[0]) for step in (prefill, decode)]
    for number, step in enumerate([prefill, decode, *again, last]):
        if not referee.result.failures:
            referee.see(number, step)
    assert [failure.code for failure in referee.result.failures] == codes
