"""vLLM's whole engine: stock, and with faults planted above its attention layer."""

import json
from functools import cache, partial

import pytest

from kvgate import Case
from kvgate.adapters import loading
from kvgate.core.errors import CannotRun
from kvgate.properties.checks.tested import BackendUnderTest
from tests import helpers
from tests.engines.copies import edited_copy
from tests.engines.planting import PEERS, before_and_after_a_fix, what_a_script_raises, with_fault
from tests.engines.whole_faults import FAULTS
from tests.helpers import ROOT, kvgate, needs_triton, result_in

pytestmark = [
    needs_triton,
    pytest.mark.skipif(not (PEERS / "vllm").is_dir(), reason="vLLM is not unpacked"),
]

# For some faults: the cause that is named, and the trace to which a run shrinks its failure.
SHRUNK = {
    "hash_forgets_its_parent": (
        "foreign-key",
        {"seqs": [(17, 17), (33, 33), (33, 33)], "requests": [{}, {"salt": 1}, {}]},
    ),
    "window_frees_a_page_early": ("freed-page", {"seqs": [(28, 32)], "layers": [{"window": 17}]}),
    "sliding_window_hit_counts_blocks_across_gaps": (
        "unwritten-key",
        {"seqs": [(65, 65), (49, 49)], "layers": [{"window": 32}]},
    ),
    "resumed_request_replays_outputs_from_stale_input_ids": (
        "wrong-input",
        {"seqs": [(1, 3), (31, 33)], "spare_pages": 0},
    ),
    "session_delivers_in_flight_token_after_stop": (
        "wrong-answer",
        {
            "seqs": [(1, 1), (2, 2)],
            "requests": [{"stops": True}, {"resumes": True}],
            "async_scheduling": True,
        },
    ),
    "request_at_max_model_len_never_finishes": ("stalled", {"spare_length": 0}),
}
# A default run misses this one, as docs/evidence.md says.
MISSED = {"hybrid_hit_not_rechecked_with_three_attention_kinds"}


@cache
def engine():
    backend = loading.load("vllm/engine", str(PEERS))
    return BackendUnderTest(backend, backend.capabilities)


def planted(name):
    return with_fault(FAULTS[name])


def outcome(name, folder):
    worker = "--worker-cls=kvgate.engines.vllm.whole.light_worker.Worker"
    case = Case(property="history", prefix_caching=True, **SHRUNK[name][1])
    run_script = partial(what_a_script_raises, flag=worker, folder=folder)
    return before_and_after_a_fix(engine(), case, FAULTS[name], run_script)


@pytest.mark.parametrize("name", SHRUNK)
def test_a_fault_is_named_and_its_script_fails_until_it_is_fixed(process, tmp_path, name):
    before, after = process.submit(outcome, name, tmp_path).result()
    assert before == ("failed", SHRUNK[name][0], True) and after == ("passed", None, False)


def refusal_of(flags):
    with pytest.raises(CannotRun) as refusal:
        loading.load(f"vllm/engine {flags}", str(PEERS))
    return str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv_cache_dtype fp8", "--only kv_dtype=fp8"),
        ("--no-enable-prefix-caching", "--only prefix_caching"),
        ("--max-model-len=99", "kvgate sets it for each trace"),
        ("--spec-tokens 3", "--only drafts=0"),
        ("--disable-sliding-window", "the model is kvgate's own"),
        ("-tp 2", "one process"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(process, flags, message):
    assert message in process.submit(refusal_of, flags).result()


def verdict_with(flags):
    backend = loading.load(f"vllm/engine {flags}", str(PEERS))
    case = Case(property="history", seqs=[(20, 20)], step_tokens=8)
    return helpers.verdict(backend, case)


def events_of_a_lone_abort():
    case = Case(property="history", seqs=[(5, 20)], requests=[{"aborted_after": 2}])
    return helpers.verdict(engine().backend, case).events


def test_an_abort_that_ends_the_trace_is_counted(process):
    assert process.submit(events_of_a_lone_abort).result() == ("an abort",)


def test_a_flag_reaches_the_engine(process):
    assert "a chunked prefill" in process.submit(verdict_with, "").result().events
    verdict = process.submit(verdict_with, "--no-enable-chunked-prefill").result()
    assert verdict.status == "inconclusive" and "vLLM does not start" in verdict.reason


def test_the_manuals_case_is_replayed_with_a_flag_and_gets_its_prefix_hit(tmp_path):
    page = (ROOT / "docs/engine.md").read_text(encoding="utf-8")
    (tmp_path / "case.json").write_text(page.partition("```json")[2].partition("```")[0])
    options = "--device", "cpu", "--source", PEERS, "--", "--watermark", "0.01"
    done = kvgate("replay", "vllm/engine", "case.json", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a prefix hit" in done.stdout
    assert result_in(tmp_path)["target"] == "vllm/engine --watermark 0.01"


@pytest.mark.sweep
def test_stock_vllm_passes_and_every_event_happens(tmp_path):
    done = kvgate("check", "vllm/engine", "--device", "cpu", "--source", PEERS, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    result = result_in(tmp_path)
    assert result["passed"] and not result["inconclusive"]
    assert len(result["coverage"]["events"]) == 12


@pytest.mark.sweep
@pytest.mark.outside_ci
@pytest.mark.parametrize("name", sorted(FAULTS.keys() - MISSED))
def test_a_default_run_catches_a_planted_fault_and_shrinks_it(tmp_path, name):
    (tmp_path / "source").mkdir()
    source = edited_copy(PEERS, tmp_path / "source", *FAULTS[name])
    done = kvgate("check", "vllm/engine", "-x", "--device", "cpu", "--source", source, cwd=tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    (case,) = (tmp_path / ".kvgate/failures").glob("*.json")
    assert len(json.loads(case.read_text())["seqs"]) <= 4
