"""SGLang's whole engine: stock, and with faults planted above its attention layer."""

import json
import shutil
from functools import cache
from pathlib import Path

import psutil
import pytest

from kvgate import Case
from kvgate.adapters import loading
from kvgate.core.errors import CannotRun
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from tests import helpers
from tests.engines.planting import PEERS, before_and_after_a_fix, what_a_script_raises
from tests.engines.sglang_whole_faults import FAULTS, REPAIRS
from tests.helpers import kvgate, needs_triton, result_in

pytestmark = [
    needs_triton,
    pytest.mark.skipif(not (PEERS / "sglang").is_dir(), reason="SGLang is not unpacked"),
]

# For some faults: the cause that is named, and a small trace that shows the fault.
SMALL = {
    "request_keeps_its_freed_copy_of_a_prefix": ("foreign-key", {"seqs": [(16, 17), (16, 17)]}),
    "radix_key_forgets_its_salt": (
        "foreign-key",
        {"seqs": [(17, 17), (17, 17)], "requests": [{}, {"salt": 1, "arrives": 2}]},
    ),
}


@cache
def engine(flags=""):
    backend = loading.load(f"sglang/engine {flags}", str(PEERS))
    return BackendUnderTest(backend, backend.capabilities)


def verdict_of(fields, flags=""):
    return helpers.verdict(engine(flags).backend, Case(property="history", **fields))


def outcome(name, folder):
    def run_script(script):
        with engine().backend._within_the_engine():
            return what_a_script_raises(script, "--device=cpu", folder)

    case = Case(property="history", prefix_caching=True, **SMALL[name][1])
    return before_and_after_a_fix(engine(), case, FAULTS[name], run_script)


@pytest.mark.parametrize("name", SMALL)
def test_a_fault_is_named_and_its_script_fails_until_it_is_fixed(process, tmp_path, name):
    before, after = process.submit(outcome, name, tmp_path).result()
    assert before == ("failed", SMALL[name][0], True) and after == ("passed", None, False)


def staged_verdicts():
    """Serve the staged traces. A window's is given drafts, as stock SGLang's decode misreads it."""
    tested = engine()
    staged = operations.drawing_for(tested.capabilities).staged(tested.capabilities)
    cases = {x.but(drafts=1) if "window" in x.features else x for x in staged.values()}
    verdicts = [helpers.verdict(tested.backend, case) for case in cases]
    return set(staged), verdicts, psutil.Process().net_connections()


def test_every_required_event_happens_and_no_socket_is_opened(process):
    required, verdicts, connections = process.submit(staged_verdicts).result()
    assert {verdict.status for verdict in verdicts} == {"passed"}
    assert {event for verdict in verdicts for event in verdict.events} == required
    assert len(required) == 11 and connections == []


@pytest.mark.parametrize("is_async", [False, True])
def test_the_last_steps_of_an_aborted_request_are_neither_a_fault_nor_a_hit(process, is_async):
    fields = {"seqs": [(5, 20)], "requests": [{"aborted_after": 2}], "async_scheduling": is_async}
    verdict = process.submit(verdict_of, fields).result()
    assert (verdict.status, verdict.events) == ("passed", ("an abort",))


def test_a_request_that_is_aborted_as_it_is_retracted_may_be_computed_again(process):
    seqs, plans = [(62, 65), (30, 33), (62, 65), (63, 66)], [{}, {}, {}, {"aborted_after": 6}]
    trace = {"seqs": seqs, "requests": plans, "page_size": 32, "spare_pages": 6, "chunk_tokens": 64}
    verdict = process.submit(verdict_of, trace).result()
    assert verdict.status == "passed" and "an abort" in verdict.events


def test_the_answer_that_an_abort_makes_too_long_is_found(process):
    trace = {"seqs": [(17, 18)], "requests": [{"aborted_after": 1}], "drafts": 5}
    (failure,) = process.submit(verdict_of, trace).result().failures
    assert failure.message == "step 1, request 0 was answered [3, 4, 126], not [3, 4]"


def test_the_decodes_short_window_is_found(process):
    verdict = process.submit(verdict_of, {"seqs": [(4, 5)], "layers": [{"window": 4}]}).result()
    assert verdict.failures[0].message.startswith("step 1, layer 0, request 0, token 4, head 0")


def test_a_flag_reaches_the_engine(process):
    trace = {"seqs": [(20, 30)], "layers": [{"window": 4}, {}], "drafts": 1, "page_size": 1}
    freed = "a page freed as it left a window"
    assert freed in process.submit(verdict_of, trace).result().events
    verdict = process.submit(verdict_of, trace, "--disable-hybrid-swa-memory").result()
    assert verdict.status == "passed" and freed not in verdict.events


def test_a_setting_that_sglang_overrides_is_not_taken_for_tested(process):
    trace = {"seqs": [(3, 5)], "cuda_graphs": "decodes"}
    verdict = process.submit(verdict_of, trace, "--attention-backend torch_native").result()
    assert verdict.status == "inconclusive" and "the case's cuda_graphs" in verdict.reason


def refusal_of(flags):
    with pytest.raises(CannotRun) as refusal:
        engine(flags)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-cache-dtype=fp8_e4m3", "--only kv_dtype=fp8"),
        ("--disable-radix-cache", "--only prefix_caching=false"),
        ("--tp-size 2", "--tp-size cannot be passed on; only these can"),
        ("--schedule-policy best", "invalid choice: 'best'"),
        ("lpm", "unrecognized arguments: lpm"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(process, flags, message):
    assert message in process.submit(refusal_of, flags).result()


def check_a_copy(folder, edits, *options):
    """Run the gate on a copy of SGLang that has these edits."""
    source = Path(folder, "source")
    shutil.copytree(PEERS / "sglang", source / "sglang")
    for path, old, new in edits:
        text = (source / path).read_text()
        assert text.count(old) == 1
        (source / path).write_text(text.replace(old, new))
    options = *options, "--device", "cpu", "--source", source
    return kvgate("check", "sglang/engine", *options, cwd=folder)


@pytest.mark.sweep
@pytest.mark.outside_ci
def test_sglang_passes_once_its_known_bugs_are_mended(tmp_path):
    done = check_a_copy(tmp_path, REPAIRS, "-n", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    result = result_in(tmp_path)
    assert result["passed"] and not result["inconclusive"]
    assert len(result["coverage"]["events"]) == 11


@pytest.mark.sweep
@pytest.mark.outside_ci
@pytest.mark.parametrize("name", FAULTS)
def test_a_default_run_catches_a_planted_fault_and_shrinks_it(tmp_path, name):
    done = check_a_copy(tmp_path, [*REPAIRS, FAULTS[name]], "-x", "-n", "1")
    print(done.stdout)
    assert done.returncode == 1, done.stdout + done.stderr
    (case,) = (tmp_path / ".kvgate/failures").glob("*.json")
    assert len(json.loads(case.read_text())["seqs"]) <= 4
