"""Each of the referee's checks, and what a pass of a whole engine requires."""

import itertools

import pytest

import kvgate
from kvgate import Case
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.engine import events, narrowing
from kvgate.properties.ops.engine.backend import Capabilities
from kvgate.properties.ops.engine.model import Chunk, Step
from kvgate.properties.ops.engine.parts import Layer
from kvgate.properties.spec import casefile
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.helpers import codes, verdict
from tests.ops.engine.toy import Spoilt, Toy

TRACE = Case(property="history", seqs=[(20, 22), (20, 21)], requests=[{}, {"branch": 1}])
IDLE = Step([], [], [], {})


def with_chunk(step, **changes):
    return step._replace(chunks=[step.chunks[0]._replace(**changes)])


def with_call(step, **changes):
    return step._replace(layers=[step.layers[0]._replace(**changes)])


def recomputing_for_ever(steps):
    return itertools.repeat(steps[0]._replace(answers={}))


SPOILT = {
    "a token of the prompt": ("wrong-input", lambda s: [with_chunk(s[0], tokens=[9] * 20)]),
    "a decoded token": ("wrong-input", lambda s: [s[0], with_chunk(s[1], tokens=[9])]),
    "a repeated position": ("wrong-input", lambda s: [with_chunk(s[0], positions=[0] * 20)]),
    "a negative position": ("wrong-input", lambda s: [s[0], with_chunk(s[1], positions=[-1])]),
    "another token's output": ("wrong-output", lambda s: [s[0], s[1]._replace(layers=s[2].layers)]),
    "a token of the answer": ("wrong-answer", lambda s: [s[0]._replace(answers={0: [9]})]),
    "an answer that is cut short": ("wrong-answer", lambda s: s[:-1]),
    "a request that is lost": ("wrong-answer", lambda s: s[:3]),
    "idling": ("stalled", lambda s: itertools.repeat(IDLE)),
    "recomputing": ("stalled", recomputing_for_ever),
}


def test_a_right_engine_passes():
    assert verdict(Toy(), TRACE).status == "passed"


@pytest.mark.parametrize(("code", "spoil"), SPOILT.values(), ids=SPOILT)
def test_a_spoilt_step_fails(code, spoil):
    assert codes(Spoilt(spoil), TRACE) == [code]


def test_an_engine_that_ignores_an_abort_fails():
    assert codes(Toy(), TRACE.but(requests=[{"aborted_after": 2}, {}])) == ["wrong-input"]


def test_an_engine_that_answers_without_running_the_model_does_not_pass():
    only_answers = Spoilt(lambda steps: [IDLE._replace(answers=x.answers) for x in steps])
    assert verdict(only_answers, TRACE).status == "inconclusive"


@pytest.mark.parametrize(
    ("changes", "cause", "words"),
    [
        ({"tables": [[100, 201]]}, "foreign-key", "holds key 0 of request 0, written in step 0"),
        ({"tables": [[7, 201]]}, "unwritten-key", "page 7, offset 0, which this layer has never"),
        ({"free_pages": [201]}, "freed-page", "its key 16 from page 201, offset 0, in a page"),
        ({}, None, "the block table and the slots are right"),
    ],
)
def test_a_wrong_output_is_traced_to_the_slot_that_was_read(changes, cause, words):
    def spoil(steps):
        return [*steps[:4], with_call(steps[4], output=steps[1].layers[0].output, **changes)]

    backend = Spoilt(spoil)
    (failure,) = verdict(backend, TRACE).failures
    assert failure.message.startswith("step 4, layer 0, request 1, token 20, head 0")
    tested = BackendUnderTest(backend, backend.capabilities)
    diagnosis = operations.of(TRACE).explain(tested, TRACE, failure, [], [])
    assert diagnosis.cause == cause
    assert words in diagnosis.lines[0]


def test_a_key_that_a_rejected_draft_left_is_named():
    def spoil(steps):
        drafted = Chunk(0, slice(0, 2), [*steps[1].chunks[0].tokens, 99], [20, 21])
        call = Toy().call(operations.of(case).build(case), 0, drafted)
        lost_write = with_call(steps[2], slots=[-1], output=call.output[1:])
        return [steps[0], steps[1]._replace(chunks=[drafted], layers=[call]), lost_write]

    case, backend = TRACE.but(drafts=1), Spoilt(spoil)
    tested = BackendUnderTest(backend, Capabilities(features={"speculation"}))
    assert operations.of(case).explain(tested, case, None, [], []).cause == "rejected-draft"


def test_a_run_in_which_a_required_event_never_happens_does_not_pass():
    with Pool("cpu", workers=1) as pool:
        result = check(pool, Target("tests.ops.engine.toy:Obedient"), Settings(profile="edges"))
    assert not result.passed and not result.findings
    for event in (events.PREEMPTION, events.CHUNKED):
        assert any(gap.startswith(f"a pass requires {event}") for gap in result.unchecked)


def test_a_case_survives_its_file_and_its_repr():
    case = TRACE.but(layers=[{"window": 17}, {"window": 17, "shares_cache": True}])
    assert casefile.decode(casefile.encode(case), type(case)) == case
    assert eval(repr(case), {"Case": kvgate.Case}) == case


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"requests": [{}]}, "one entry for each of seqs"),
        ({"requests": [{}, {"arives": 1}]}, "unknown field `arives`"),
        ({"requests": [{}, {"resumes": True}]}, "must extend the request before it"),
        ({"requests": [{}, {"branch_at": 5}]}, "request 1 needs a branch"),
        ({"layers": [{"shares_cache": True}]}, "no earlier layer is like it"),
    ],
)
def test_a_trace_that_means_nothing_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Case(property="history", seqs=TRACE.seqs, **fields)


def test_a_real_models_layers_become_tiny_ones_of_the_same_kinds():
    full = Case(kv_heads=8, gqa_ratio=4, head_size=128)
    model = [full.but(window=2047, shares_cache=True), full, full.but(alibi=True)]
    c = narrowing.for_model(Capabilities(features={"window", "kv_sharing", "sinks"}), model)
    sizes = {"gqa_ratio": 4, "head_size": 128}
    windowed = [Layer(window=31, shares_cache=shares, **sizes) for shares in (False, True)]
    assert c.layers == (*windowed, Layer(**sizes))
    assert c.features == {"window", "kv_sharing"}
    assert "has no alibi" in narrowing.reason_against(model[2], c)
