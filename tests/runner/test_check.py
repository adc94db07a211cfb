from pathlib import Path

import pytest

from kvgate import Case
from kvgate.runner.check import Settings, check
from kvgate.runner.protocol import Target
from kvgate.runner.replay import replay
from tests.helpers import needs_triton


def run(pool, name, *properties, timeout=20, **settings):
    target = Target(name if ":" in name else f"tests.runner.targets:{name}", timeout=timeout)
    return check(pool, target, Settings(properties=properties, **settings))


def test_one_failure_does_not_hide_another(pool):
    result = run(pool, "FourBugs", "visibility", "write")
    causes = {finding.diagnosis.cause for finding in result.findings}
    assert causes == {"window-off-by-one", "sinks-ignored", "wrong-kv-head", "fp8-saturation"}
    assert len(result.findings) == 4
    assert all(finding.case.keys <= 3 for finding in result.findings)


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("Segfaults", "crashed", "SIGSEGV"),
        ("Exits", "crashed", "exit code 0"),
        ("Hangs", "hung", "targets.py"),
    ],
)
def test_a_lost_worker_is_a_shrunk_finding_and_the_rest_still_runs(pool, name, code, words):
    result = run(pool, name, "needles", timeout=0.4)
    (finding,) = result.findings
    assert (finding.failure.code, finding.case.seqs, finding.case.window) == (code, ((1, 1),), 2)
    assert words in finding.failure.message
    assert "with the window off" in finding.cures
    assert result.properties["needles"].passed > 30
    assert any("were not run" in caveat for caveat in result.caveats)


@pytest.mark.parametrize(
    "name", [pytest.param("slow_triton:Slow", marks=needs_triton), "targets:CompilesSlowly"]
)
def test_compiling_or_finishing_program_after_program_is_not_a_hang(pool, name):
    result = replay(pool, Target(f"tests.runner.{name}", timeout=0.7), {Path(): Case()})
    assert (result.passed, result.findings) == (True, [])


def test_a_target_may_print(pool):
    assert run(pool, "Chatters", "repeat").passed


def test_a_run_that_checked_nothing_does_not_pass(pool):
    result = run(pool, "RefusesEverything", "needles")
    assert (result.passed, result.cases, result.error) == (
        False,
        0,
        "nothing was checked: not today",
    )
    assert result.refused["not today"] > 0


def test_unwritten_scratch_memory_fails_every_time(pool):
    (finding,) = run(pool, "ReadsUnwrittenScratch", "needles").findings
    assert (finding.failure.code, finding.remarks) == ("non-finite-output", [])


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


def test_a_seed_fixes_the_result(pool):
    first, again, other = (
        run(pool, "tests.faults.in_visibility:TopLeftCausal", "needles", seed=seed)
        for seed in (3, 3, 4)
    )
    assert (first.findings, first.coverage) == (again.findings, again.coverage)
    assert first.coverage != other.coverage
