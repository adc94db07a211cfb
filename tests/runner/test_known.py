"""A known failure excuses itself on any seed, and nothing else, not even inside its own region."""

import json

import msgspec
import pytest
import torch

import kvgate
from kvgate import Case
from kvgate.cli.running import Options
from kvgate.core.errors import CannotRun
from kvgate.ports.compare import Side, compare, entries_of
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.reports import findings
from kvgate.runner import known
from kvgate.runner.result import Result
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.answers import InProcess, verdict_on
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.model import Model


class Sound(Model):
    capabilities = kvgate.Capabilities(
        dtypes={"float16", "float32"},
        page_sizes=[16],
        head_sizes=[16],
        gqa_ratios=[1, 2],
        features={"window", "sinks", "softcap"},
    )


class WideWindow(Sound):
    """One of the known mistakes reproduces this."""

    def in_window(self, b, distance):
        return distance.abs() <= b.window


class SinksInOddRows(Sound):
    """No known mistake reproduces this: every other query of a sequence has twice the sink."""

    def sequence(self, b, seq, start, end, keys):
        self.odd = torch.arange(end - start)[:, None] % 2
        return super().sequence(b, seq, start, end, keys)

    def sink(self, b, splits):
        return super().sink(b, splits) + 0.7 * self.odd


class Old(WideWindow, SinksInOddRows):
    pass


# Each new bug lies wholly inside the region of an old one, and in its GQA layers only.
REGIONS = {
    "window": lambda b: b.window and b.seq_lens.max() > b.window,
    "sinks": lambda b: b.sinks is not None and b.max_query_len > 1,
}
NEW_BUGS = ("zeros", "wrong scale", "dropped key", "another head", "small error")


def with_new_bug(bug, region):
    def has(b, name):
        return name == bug and b.query.shape[1] > b.key_cache.shape[2] and REGIONS[region](b)

    class New(Old):
        def scale(self, b):
            return b.scale * (1.1 if has(b, "wrong scale") else 1)

        def visible(self, b, pos, index, keys):
            mask = super().visible(b, pos, index, keys)
            return mask & (index != pos - 1) if has(b, "dropped key") else mask

        def store(self, b, rows, output, keys):
            if has(b, "another head"):
                output = output.roll(1, 1)
            factor = 0 if has(b, "zeros") else 1.01 if has(b, "small error") else 1
            super().store(b, rows, output * factor, keys)

    return New()


def run(backend, more=(), **settings):
    with Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities))) as pool:
        return check(pool, Target("mine"), Settings(properties=["needles"], **settings), None, more)


def entries_in(result):
    return tuple(
        entry for finding in (*result.known, *result.findings) for entry in finding.entries
    )


@pytest.fixture(scope="module")
def recording():
    return run(Old(), effort=Effort(to_excuse=True))


@pytest.fixture(scope="module")
def recorded(recording, tmp_path_factory):
    path = tmp_path_factory.mktemp("known") / "known.json"
    path.write_text(known.dumps(known.KnownFailures(entries_in(recording))))
    return known.load(path).entries


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_known_failures_are_excused_on_any_seed(recorded, seed):
    result = run(Old(), known=recorded, seed=seed)
    assert (result.passed, result.findings) == (True, [])
    assert all(each.occurrences > 5 for each in result.known)
    # No mistake reproduces one of the two, so its cases on another seed prove nothing.
    assert any("were not recorded" in part for part in result.left_out) == (seed != 0)


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("bug", NEW_BUGS)
def test_a_new_bug_inside_a_known_region_fails(recorded, bug, region):
    no_time_to_shrink = Effort(findings=0)
    new = with_new_bug(bug, region)
    assert run(new, known=recorded, seed=1, fail_fast=True, effort=no_time_to_shrink).findings


def test_other_rounding_is_no_new_bug(recorded):
    class Retuned(Old):
        tile = 16

        def weights(self, b, weights):
            return weights

    assert run(Retuned(), known=recorded).passed


def test_fixing_one_of_two_bugs_in_a_case_is_no_new_bug(recorded):
    for kernel in (WideWindow(), SinksInOddRows()):
        result = run(kernel, known=recorded)
        assert (result.passed, len(result.stale)) == (True, 1)


def test_a_changed_failure_is_named_and_can_be_recorded_again(recorded):
    new = with_new_bug("small error", "sinks")
    result = run(new, known=recorded, effort=Effort(to_excuse=True))
    assert any("region of a known failure" in x for each in result.findings for x in each.remarks)
    assert run(new, known=entries_in(result)).passed
    assert not run(Old(), known=entries_in(result), fail_fast=True).passed


def test_recording_again_keeps_the_waivers_and_drops_what_is_fixed(pool, recorded, tmp_path):
    path = waiving(tmp_path, {"dtype": "fp32"})
    before = known.load(path)._replace(entries=recorded)
    path.write_text(known.dumps(before))
    options = Options(known=path, add_known=True, properties=("repeat",))
    target = options.target(f"{__name__}:WideWindow")
    options.finished(pool, target, check(pool, target, options.settings()))
    (entry,), waived = known.load(path)
    assert (entry.cause, waived) == ("window-off-by-one", before.waived)
    assert any(witness.case.property == "needles" for witness in entry.witnesses)


def test_an_entry_without_witnesses_excuses_only_what_its_mistake_reproduces():
    window = known.Entry(Case(window=2, seqs=((1, 3),), head_size=16), "wrong-output")
    fixed = known.Entry(Case(softcap=30.0, head_size=16), "wrong-output", "fixed")
    result = run(WideWindow(), known=(window, fixed))
    assert (result.passed, result.stale) == (True, ["entry 2, fixed"])
    sinks = known.Entry(Case(sinks=True, seqs=((2, 2),), head_size=16), "wrong-output")
    result = run(SinksInOddRows(), known=(sinks,), fail_fast=True)
    assert result.findings and any("--add-known" in note for note in result.caveats)

    class AndZeros(WideWindow):
        def store(self, b, rows, output, keys):
            super().store(b, rows, output * (not b.window or keys < 20), keys)

    assert run(AndZeros(), known=(window,), fail_fast=True).findings


def test_a_small_known_error_excuses_no_large_one_in_a_case_that_was_not_recorded():
    class SmallError(Sound):
        def store(self, b, rows, output, keys):
            offset = 1e-4 if b.softcap and output.dtype == b.query.dtype else 0
            super().store(b, rows, output + offset, keys)

    class AndZeros(SmallError):
        def store(self, b, rows, output, keys):
            super().store(b, rows, output * (keys != 777), keys)

    unrecorded = Case(property="needles", inputs="needles", head_size=16, dtype="float32")
    unrecorded = unrecorded.but(softcap=30.0, seqs=((2, 777),))
    entries = entries_in(run(SmallError(), effort=Effort(to_excuse=True)))
    assert run(SmallError(), more=[unrecorded], known=entries).passed
    assert run(AndZeros(), more=[unrecorded], known=entries, fail_fast=True).findings


@pytest.mark.parametrize("wrong_calls", [1, 3])
def test_a_slight_error_behind_a_known_mistake_counts_if_it_comes_back(wrong_calls):
    class Slight(WideWindow):
        calls = 0

        def store(self, b, rows, output, keys):
            self.calls += 1
            super().store(b, rows, output * (1.0012 if self.calls <= wrong_calls else 1), keys)

    case = Case(property="accuracy", inputs="randn", head_size=16, window=5, seqs=((200, 200),))
    tested = BackendUnderTest(Slight(), Slight.capabilities)
    (failure,) = verdict_on(tested, case, ("window-off-by-one",)).failures
    assert (failure.evidence.size == 0) == (wrong_calls == 1)


def test_a_known_exception_excuses_no_other_one():
    class Raises(Sound):
        def capped(self, b, scores):
            if b.softcap:
                raise self.error()
            return scores

        def error(self):
            return NotImplementedError()

    class RaisesAnother(Raises):
        def error(self):
            return IndexError()

    entries = entries_in(run(Raises(), effort=Effort(to_excuse=True)))
    assert run(Raises(), known=entries, seed=1).passed
    assert run(RaisesAnother(), known=entries, fail_fast=True).findings


@pytest.mark.parametrize("property", ["write", "merge_states"])
def test_other_operations_have_evidence_too(property):
    def evidence(factor):
        class Wrong(Sound):
            capabilities = kvgate.Capabilities(features={"merge_states"})

            def source(self, rows):
                return rows * factor

            def merge_states(self, a, a_lse, b, b_lse):
                return a * factor, a_lse

        case = Case(property=property, inputs="randn", seqs=((3, 9),))
        return verdict_on(BackendUnderTest(Wrong(), Wrong.capabilities), case).failures[0].evidence

    assert evidence(1.5).repeats(evidence(1.5))
    assert not evidence(1.5).repeats(evidence(1.6))


def compared_with(base, candidate, **settings):
    """As `kvgate compare` does with a candidate that is a target."""
    entries = tuple(entry for finding in base.findings for entry in entries_of(finding))
    result = run(candidate, known=entries, baseline=base.baseline(), **settings)
    return compare(base, Side.of(result), sorted_already=True)


def test_a_comparison_excuses_by_the_same_rule(recording):
    new, only_checked = with_new_bug("small error", "sinks"), Side.of(run(Old()))
    for base in (Side.of(recording), only_checked):
        assert compared_with(base, Old()).passed
        assert compared_with(base, new, fail_fast=True).findings
    assert compare(only_checked, Side.of(recording)).findings == []
    assert compare(only_checked, only_checked).passed
    assert compare(only_checked, Side.of(run(new, effort=Effort(findings=0)))).findings


def test_results_without_evidence_do_not_show_that_a_failure_is_old(recording):
    side = Side.of(recording)
    bare = {case: msgspec.structs.replace(x, evidence=[]) for case, x in side.outcomes.items()}
    assert "give the candidate as a target" in compare(side._replace(outcomes=bare), side).error


def waiving(tmp_path, *regions):
    path = tmp_path / "known.json"
    waived = [{"note": "not yet", "where": where} for where in regions]
    path.write_text(json.dumps({"version": 3, "waived": waived}))
    return path


def test_a_waived_region_is_not_run_and_is_listed_as_not_checked(pool, tmp_path):
    def checked(where):
        options = Options(
            known=waiving(tmp_path, where), properties=("visibility",), fail_fast=True
        )
        return check(pool, options.target(f"{__name__}:WideWindow"), options.settings())

    result = checked({"features": "window"})
    assert (result.passed, "window" in result.coverage["features"]) == (True, False)
    assert "the waived region not yet (features window)" in result.left_out
    assert any("not checked: not yet" in note for note in findings.limits(result))
    (finding,) = checked({"features": ["window"], "dtype": "FP16"}).findings
    assert finding.case.dtype == "float32"
    assert "nothing was checked" in checked({"dtype": ["fp16", "fp32"]}).error


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({}, "every case"),
        ({"dtpye": "fp16"}, "did you mean 'dtype'"),
        ({"dtype": "fp17"}, "unknown dtype"),
        ({"dtype": []}, "lists no value"),
        ({"features": ["windows"]}, "did you mean 'window'"),
        ({"window": True}, "window cannot be True"),
        ({"seqs": [[1, 1]]}, "cannot be given by seqs"),
    ],
)
def test_a_bad_waiver_is_refused_by_name(where, message, tmp_path):
    with pytest.raises(CannotRun, match=rf"waived\[0\].*{message}"):
        known.load(waiving(tmp_path, where))


def test_recording_a_sound_kernel_leaves_a_file_for_the_next_run(pool, tmp_path):
    path = tmp_path / "known.json"
    with pytest.raises(CannotRun, match="--add-known"):
        Options(known=path).settings()
    options = Options(known=path, add_known=True)
    options.finished(pool, options.target("reference"), Result(target="reference"))
    assert known.load(path) == known.KnownFailures()
