import inspect
import json
from pathlib import Path

import pytest

from kvgate import Case
from kvgate.properties.ops.attention.sweep import Sweep
from kvgate.properties.spec import casefile
from kvgate.reports import findings
from kvgate.runner.conclusion import exit_code
from kvgate.runner.run import Progress, Settings
from kvgate.runner.search.check import check
from kvgate.runner.search.replay import replay
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.protocol import Target
from tests.helpers import needs_triton
from tests.runner import targets


def run(pool, name, *properties, timeout=20, **settings):
    target = Target(name if ":" in name else f"tests.runner.targets:{name}", timeout=timeout)
    return check(pool, target, Settings(properties=properties, **settings))


@pytest.mark.sweep
def test_one_failure_does_not_hide_another(pool):
    result = run(pool, "FourBugs", "visibility", "write")
    causes = {finding.diagnosis.cause for finding in result.findings}
    assert causes == {"window-off-by-one", "sinks-ignored", "wrong-kv-head", "fp8-saturation"}
    assert len(result.findings) == 4
    assert all(finding.case.keys <= 3 for finding in result.findings)


def test_a_kernel_that_fails_everywhere_has_one_finding_and_no_failure_left_over(pool):
    result = run(pool, "HalvesEveryOutput", "needles")
    (finding,) = result.findings
    assert result.unsorted == 0
    assert finding.occurrences >= result.properties["needles"].failed > 60


@pytest.mark.sweep
def test_one_underflow_is_one_finding_whichever_numbers_show_it(pool):
    result = run(pool, "SmallWeightsUnderflowInAWindow", "accuracy")
    assert (len(result.findings), result.unsorted) == (1, 0)


def test_one_wrong_index_is_one_finding_whichever_kernel_uses_it(pool):
    result = run(pool, "StraysInEachKernelUnderAWindow", "needles")
    (finding,) = result.findings
    assert (len(finding.entries), result.unsorted) == (2, 0)


def test_a_lone_empty_row_is_known_to_be_what_its_failure_needs(pool):
    (finding,) = run(pool, "DecodeDividesByAnEmptySum", "needles").findings
    assert (finding.case.seqs, finding.passes) == (((1, 0),), ["without empty rows"])


@pytest.mark.sweep
def test_two_bugs_with_opposite_conditions_do_not_pass_controls_back_and_forth(pool):
    name, every_control = "NarrowsADecodesWindowAndIgnoresAWindowOfOne", Effort(to_excuse=True)
    result = run(pool, name, "visibility", effort=every_control)
    assert len(result.findings) == 2 and result.cases < 1000


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("Segfaults", "crashed", "SIGSEGV"),
        pytest.param("Exits", "crashed", "exit code 0", marks=pytest.mark.sweep),
        pytest.param("Hangs", "hung", "targets.py", marks=pytest.mark.sweep),
    ],
)
def test_a_lost_worker_is_a_shrunk_finding_and_the_rest_still_runs(pool, name, code, words):
    result = run(pool, name, "needles", timeout=0.4)
    (finding,) = result.findings
    assert (finding.failure.code, finding.case.seqs, finding.case.window) == (code, ((1, 1),), 2)
    assert words in finding.failure.message
    assert "with the window off" in finding.passes
    assert result.properties["needles"].passed > 30
    assert any("were not run" in caveat for caveat in result.caveats)


@pytest.mark.parametrize(
    "name", [pytest.param("triton_kernels:Slow", marks=needs_triton), "targets:CompilesSlowly"]
)
def test_compiling_or_finishing_program_after_program_is_not_a_hang(pool, name):
    result = replay(pool, Target(f"tests.runner.{name}", timeout=0.7), {Path(): Case()})
    assert (result.passed, result.findings) == (True, [])


def test_a_large_step_that_is_too_slow_for_a_cpu_is_not_judged_and_the_result_says_so(pool):
    target = Target("tests.runner.targets:SlowOnLargeSteps", timeout=0.2)
    large = Case(property="serving_sizes", seqs=[(1, 2**17 + 1)], gqa_ratio=8)
    result = replay(pool, target, {Path(): large})
    assert (result.passed, result.findings) == (False, [])
    assert "took too long on a CPU" in result.error


def test_a_sweep_of_short_sequences_that_is_too_slow_for_a_cpu_is_no_hang(pool):
    target = Target("tests.runner.targets:SlowOnManySequences", timeout=0.2)
    sweep = Case(property="serving_sizes", seqs=[(1, 40)], sweep=Sweep(contexts=40, batch=40))
    result = replay(pool, target, {Path(): sweep})
    assert (result.passed, result.findings) == (False, [])
    assert "took too long on a CPU" in result.error


def test_a_target_may_print(pool):
    assert run(pool, "Chatters", "repeat").passed


def test_a_run_that_checked_nothing_does_not_pass(pool):
    result = run(pool, "RefusesEverything", "needles")
    assert (result.passed, result.cases) == (False, 0)
    assert result.error.startswith("nothing was checked: refused (not today)")
    assert result.refused["not today"] > 0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param("RunsOutOfMemory", "the device ran out of memory", marks=pytest.mark.sweep),
        ("RefusesLongSequences", "visibility on several pages and tiles of keys"),
        pytest.param("RefusesADeclaredDtype", "with dtype bfloat16", marks=pytest.mark.sweep),
    ],
)
def test_a_run_that_checked_too_little_says_what_it_left_out(name, words, pool):
    result = run(pool, name, "visibility")
    assert (result.passed, result.findings, result.cases > 0) == (False, [], True)
    assert words in result.error


@pytest.mark.sweep
def test_a_narrow_declaration_is_no_failure(pool):
    assert run(pool, "DecodesOnly", "visibility", "chunking").passed


@pytest.mark.sweep
def test_a_known_failure_does_not_excuse_a_wider_one(pool):
    (old,) = run(pool, "WrongPast4096Keys", "visibility", effort=Effort(to_excuse=True)).findings
    assert run(pool, "WrongPast4096Keys", "visibility", known=old.entries, seed=1).passed
    for second in ("NanInEveryDecode", "WrongInEveryDecode"):
        assert run(pool, second, "visibility", known=old.entries, fail_fast=True).findings


@pytest.mark.sweep
def test_a_fault_that_needs_an_earlier_call_is_saved_with_it(pool):
    (finding,) = run(pool, "RemembersAWindow", "needles", fail_fast=True).findings
    (earlier,) = finding.case.history
    assert (earlier.window, earlier.keys, finding.case.window) == (2, 1, None)
    target = Target("tests.runner.targets:RemembersAWindow")
    saved = casefile.parse(json.loads(casefile.dumps(finding.case)))
    assert replay(pool, target, {Path(): saved}).findings
    assert replay(pool, target, {Path(): saved.but(history=())}).passed


def test_a_failure_that_does_not_come_back_still_fails(pool, tmp_path):
    (tmp_path / "once.py").write_text(
        "import pathlib\n"
        "from tests.runner.targets import Small\n"
        "class Once(Small):\n"
        "    def store(self, b, rows, output, keys):\n"
        "        done = pathlib.Path(__file__).with_name('done')\n"
        "        super().store(b, rows, output + (not done.exists()), keys)\n"
        "        done.touch()\n"
    )
    (finding,) = run(pool, f"{tmp_path}/once.py:Once", "needles").findings
    assert "it did not come back" in finding.remarks[0]


@pytest.mark.parametrize("stage", ["checking", "shrinking"])
def test_an_interrupted_run_keeps_its_failures(stage, pool):
    class Interrupts(Progress):
        now, failed = "", 0

        def stage(self, name, total=None):
            self.now = name

        def advance(self, verdict):
            self.failed += verdict.status == "failed"
            if stage == "checking" and self.failed == 16:
                raise KeyboardInterrupt

        def found(self, result):
            if self.now.startswith("shrinking"):
                raise KeyboardInterrupt

    target = Target("tests.faults.in_visibility:TopLeftCausal")
    result = check(pool, target, Settings(properties=["needles"]), Interrupts())
    assert (result.stopped, result.cases >= 16, exit_code(result)) == ("interrupted", True, 1)
    assert replay(pool, target, {Path(): result.findings[0].case}).findings


@pytest.mark.parametrize("name", ["RaisesInForward", "RaisesInUnsupported", "RaisesInAPredicate"])
def test_the_users_own_message_file_and_line_are_shown(name, pool):
    result = run(pool, name, "repeat", fail_fast=True)
    said = result.error or "\n".join(findings.lines(result, result.findings[0]))
    line = inspect.getsourcelines(targets.open_a_file)[1] + 1
    assert r"cannot open caf\udce9.bin" in said
    assert f"targets.py:{line}" in said


@pytest.mark.sweep
def test_unwritten_scratch_memory_fails_every_time(pool):
    (finding,) = run(pool, "ReadsUnwrittenScratch", "needles").findings
    assert (finding.failure.code, finding.remarks) == ("non-finite-output", [])


@pytest.mark.sweep
def test_a_write_kernel_can_be_gated_alone(pool):
    result = run(pool, "OnlyWrites", "write", "visibility")
    assert (result.passed, result.skipped) == (True, {"visibility": "the target has no forward"})


def test_the_token_is_named_in_a_long_context(pool):
    result = run(
        pool, "tests.faults.in_visibility:SplitsOverlapByAKey", "visibility", fail_fast=True
    )
    (finding,) = result.findings
    assert finding.case.seqs == ((1, 513),)
    assert "twice read key 512: page 32, offset 0" in finding.diagnosis.lines[0]


@pytest.mark.sweep
def test_a_seed_fixes_the_result(pool):
    first, again, other = (
        run(pool, "tests.faults.in_visibility:TopLeftCausal", "needles", seed=seed)
        for seed in (3, 3, 4)
    )
    assert (first.findings, first.coverage) == (again.findings, again.coverage)
    assert first.coverage != other.coverage
