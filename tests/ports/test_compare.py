"""Only what is new fails a comparison."""

import msgspec
import pytest

from kvgate.core.errors import CannotRun
from kvgate.core.timings import Benchmark, Time, Workload
from kvgate.ports.compare import Side, compare
from kvgate.ports.speeds import speeds
from kvgate.runner import result as results
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.workers.protocol import Target
from tests.helpers import ROOT, kvgate, result_in

KERNEL = """
import kvgate
from tests.faults import in_numerics, in_visibility
class Mine({}):
    capabilities = kvgate.Capabilities(page_sizes=[16], features={{"window", "sinks"}})
"""


def rows(result, title):
    return next(section.rows for section in result.sections if section.title == title)


@pytest.fixture(scope="module")
def side(pool):
    def run(name):
        target = Target(name if ":" in name else f"tests.runner.targets:{name}")
        return Side.of(check(pool, target, Settings(properties=["needles"])))

    return run


@pytest.mark.sweep
def test_two_sources_of_one_target(tmp_path):
    old = "in_visibility.WindowInclusive"
    for folder, bases in {"old": old, "new": f"{old}, in_numerics.SinksDropped"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(KERNEL.format(bases))
    sources = "--base-source", "old", "--candidate-source", "new"
    options = "--property=needles", "--seed=3", "-n1"
    run = kvgate("compare", *["mine:Mine"] * 2, *sources, *options, cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    result = result_in(tmp_path)
    assert [x["diagnosis"]["cause"] for x in result["findings"]] == ["sinks-ignored"]
    assert [x["diagnosis"]["cause"] for x in result["known"]] == ["window-off-by-one"]

    # The other way round, something is fixed. The cases that had both bugs now have other numbers,
    # and the folders alone cannot show that those are the old bug's.
    run = kvgate("compare", ".kvgate", ".kvgate/base", "--out", "back", cwd=tmp_path)
    assert (run.returncode, "sinks-ignored with sinks" in run.stdout) == (2, True), run.stderr
    assert "give the candidate as a target" in run.stderr
    back = "compare", ".kvgate", "mine:Mine", "--candidate-source", "old", "--out", "back"
    assert kvgate(*back, *options, cwd=tmp_path).returncode == 0
    assert kvgate("compare", ".kvgate", ".kvgate/base", cwd=tmp_path).returncode == 2


@pytest.mark.sweep
def test_a_source_that_was_not_used_is_refused(tmp_path, monkeypatch):
    """The candidate is installed, and each checkout keeps its package under src/."""
    for folder, bases in {"old": "in_numerics.Model", "new": "in_numerics.SinksDropped"}.items():
        (package := tmp_path / folder / "src/mine").mkdir(parents=True)
        (package / "__init__.py").write_text(KERNEL.format(bases))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "new/src"))

    def compared(folder):
        sources = "--base-source", f"old/{folder}", "--candidate-source", f"new/{folder}"
        options = "--property=needles", "-n1"
        return kvgate("compare", "mine:Mine", "mine:Mine", *sources, *options, cwd=tmp_path)

    run = compared("")
    assert (run.returncode, "give old/src as the source" in run.stderr) == (2, True), run.stderr
    assert compared("src").returncode == 1
    assert str(tmp_path / "new/src/mine/__init__.py") in result_in(tmp_path)["loaded"]
    base = results.load(tmp_path / ".kvgate/base/result.json")
    assert str(tmp_path / "old/src/mine/__init__.py") in base.loaded


@pytest.mark.sweep
def test_a_lost_capability_fails_and_a_gained_one_does_not(side):
    whole, small = side("tests.faults.model:Model"), side("Small")
    lost = compare(whole, small)
    assert not lost.passed
    assert ["the feature sinks is no longer declared", "-"] in rows(lost, "Lost capabilities")
    assert compare(small, whole).passed


def test_a_case_that_passed_before_is_never_excused(side):
    base = side("Small")
    case, outcome = next(iter(base.outcomes.items()))
    worse = msgspec.structs.replace(outcome, status="failed", codes=["wrong-output"])
    result = compare(base, base._replace(outcomes=base.outcomes | {case: worse}))
    assert (result.passed, result.findings[0].case) == (False, case)

    def erring(error):
        return {c: msgspec.structs.replace(x, error=error) for c, x in base.outcomes.items()}

    grown = compare(base._replace(outcomes=erring(1e-4)), base._replace(outcomes=erring(3e-4)))
    assert grown.passed
    assert {row[3] for row in rows(grown, "RMS error by feature")} == {"3.00x"}


def test_a_result_of_version_1_can_be_a_side(tmp_path):
    (tmp_path / "result.json").write_bytes((ROOT / "tests/samples/result-v1.json").read_bytes())
    old = Side.read(tmp_path)
    assert "do not show whether" in compare(old, old).error  # it has no evidence
    clean = Side(msgspec.structs.replace(old.result, findings=[]), {})
    assert compare(clean, old).findings


def test_an_older_result_keeps_its_declaration_and_its_pictures_of_unshrunk_cases():
    old, new = (results.load(ROOT / f"tests/samples/result-v{n}.json") for n in (2, 4))
    assert {x.picture.before_shrinking for x in old.findings if x.picture} == {True}
    assert {x.picture.before_shrinking for x in new.findings if x.picture} == {False}
    assert "window" in old.declared["features"] and old.declared["page_size"] is None


def test_a_regression_must_exceed_the_threshold_and_the_noise():
    def timed(device="GPU", **times):
        rows = [
            Workload(n, True, 1, {"t": Time(x, "", None, noise=0.02)}) for n, x in times.items()
        ]
        return Benchmark(target="t", device=device, limits={}, workloads=rows, missing={})

    _, slower = speeds(timed(a=100, b=100, c=100), timed(a=108, b=110, c=50), 0.05)
    assert (slower.fails, [row[0] for row in slower.rows]) == (True, ["b"])
    with pytest.raises(CannotRun, match="cannot compare"):
        speeds(timed(a=1), timed("another", a=1), 0.05)
