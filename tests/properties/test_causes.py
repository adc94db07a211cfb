"""A cause is true or absent: these faults each look like another."""

import random

import pytest
import torch

from kvgate import Capabilities, Case
from kvgate.core.verdict import Diagnosis, Failure, Row
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.diagnosis import residual
from kvgate.properties.ops.attention.diagnosis.output import diagnose
from kvgate.properties.ops.attention.diagnosis.picture import picture
from kvgate.properties.ops.attention.diagnosis.tokens import name_token
from kvgate.runner.run import Run, Settings
from kvgate.runner.workers.protocol import Target
from tests import helpers
from tests.faults.in_memory import ScalesTheQueryInPlace
from tests.faults.in_visibility import SharedPagesReadOnce
from tests.faults.model import Model, is_paged


class LengthRoundedDown(Model):
    """A last page that holds one key is not counted."""

    def loaded(self, b, keys):
        return keys - 1 if is_paged(b) and keys > 1 and keys % b.page_size == 1 else keys


class SoftcapAfterAlibi(Model):
    def capped(self, b, scores):
        return scores

    def biased(self, b, scores, pos, index):
        return super().capped(b, super().biased(b, scores, pos, index))


class RepeatedPageIsSkipped(Model):
    """A page that the table names twice is taken for padding."""

    def pages(self, b, seq, column):
        pages = super().pages(b, seq, column)
        twice = (b.block_table.flatten() == pages[:, None]).sum(1) > 1
        return pages.where(~twice, pages.new_tensor(len(b.key_cache) - 1))


class WrongNowAndThen(Model):
    chance = 0.5

    def store(self, b, rows, output, keys):
        b.output[rows] = output + (random.SystemRandom().random() < self.chance)


class WrongMostTimes(WrongNowAndThen):
    chance = 0.8


class DependsOnItsNeighbours(Model):
    def store(self, b, rows, output, keys):
        b.output[rows] = output + (len(b.seq_lens) == 1)


class AlibiDistanceOneTooLarge(Model):
    """Softmax cancels the same error in every score, unless there is a sink."""

    def biased(self, b, scores, pos, index):
        return super().biased(b, scores, pos + 1, index)

    def report(self, b, lse):
        return None

    capabilities = Capabilities(features={"alibi", "sinks"})


class DecodesAlibiDistanceOneTooLarge(AlibiDistanceOneTooLarge):
    capabilities = Capabilities(features={"alibi", "sinks"}, max_query_len=1)


class StoresOnlyTheFirstHead(Model):
    def store(self, b, rows, output, keys):
        b.output[rows] = 0
        b.output[rows, 0] = output[:, 0]


class StoresOnlyEightChannels(Model):
    def store(self, b, rows, output, keys):
        b.output[rows] = 0
        b.output[rows, :, :8] = output[..., :8]


class TakesHeadsForThePageSize(Model):
    def scatter(self, b, cache, page, offset, codes):
        slot = page * cache.shape[2] + offset
        super().scatter(b, cache, slot // b.page_size, slot % b.page_size, codes)


class AddsOne(Model):
    def store(self, b, rows, output, keys):
        b.output[rows] = output + 1


class NeverMasks(Model):
    def visible(self, b, pos, index, keys):
        return (index < keys) & (pos >= 0)


class NeverSinks(Model):
    def sink(self, b, splits):
        return torch.tensor(-torch.inf)


def under_test(fault):
    return BackendUnderTest(fault(), fault.capabilities)


def finding(pool, fault, *cases):
    run = Run(pool, Target(f"{__name__}:{fault.__name__}"), Settings(fail_fast=True), None)
    with run.concluding():
        run.begin()
        run.scheduler.add(cases)
        run.work()
    return run.result.findings[0]


def test_a_fault_in_the_lengths_is_no_causal_off_by_one(pool):
    found = finding(pool, LengthRoundedDown, Case(seqs=[(1, 33)]))
    assert found.diagnosis.cause == "dropped-key"


def test_a_misplaced_softcap_is_not_rounding(pool):
    case = Case(property="accuracy", inputs="randn", seqs=[(8, 200)], softcap=5.0, alibi=True)
    found = finding(pool, SoftcapAfterAlibi, case.but(gqa_ratio=8))
    assert found.diagnosis.cause is None
    assert (found.case.alibi, found.case.softcap) == (True, 5.0)


def test_a_repeated_page_is_not_blamed_on_stale_ids(pool):
    found = finding(pool, RepeatedPageIsSkipped, Case(seqs=[(1, 40)], hazards=["stale_ids"]))
    assert found.diagnosis.cause == "repeated-page"


@pytest.mark.parametrize("fault", [AlibiDistanceOneTooLarge, DecodesAlibiDistanceOneTooLarge])
def test_a_wrong_alibi_distance_is_no_causal_off_by_one(pool, fault):
    case = Case(property="accuracy", inputs="peaked", seqs=[(1, 9)], alibi=True, sinks=True)
    assert finding(pool, fault, case).diagnosis.cause is None


@pytest.mark.parametrize("fault", [StoresOnlyTheFirstHead, StoresOnlyEightChannels])
def test_an_output_that_is_not_stored_is_no_dropped_key(fault):
    found = name_token(under_test(fault), Case(seqs=[(1, 12)], gqa_ratio=2), Row(0, 0, 1))
    assert found.cause is None
    assert "never stored" in found.lines[0]


def test_neither_is_it_from_the_output_alone():
    case = Case(property="accuracy", inputs="randn", seqs=[(1, 12)], gqa_ratio=2, sinks=True)
    step = Step(under_test(StoresOnlyTheFirstHead), case).run()
    assert residual.from_step(step, Row(0, 0, 1)).cause is None


def diagnosed(fault, case, change=lambda sequence: sequence):
    """Diagnoses the fault's output as `assert_close` does, with no further run."""
    step = Step(under_test(fault), case).run()
    observed = step.observed._replace(problem=step.observed.problem.map(change), lse=None)
    failure = Failure("wrong-output", "", row=Row(0, 0, 0))
    return diagnose(observed, case, failure, lambda seq, key: -1)


def test_two_mistakes_that_give_the_same_output_are_both_shown_and_neither_is_named():
    case = Case(property="accuracy", inputs="randn", seqs=[(2, 9)])
    found = diagnosed(NeverMasks, case)
    assert found.cause == "masked-key"
    assert "mask is not applied" in found.lines[1] and "the key after it" in found.lines[2]
    assert diagnosed(NeverMasks, case.but(seqs=[(4, 9)])).cause == "causal-ignored"


def test_sinks_that_hold_nan_are_not_said_to_be_ignored():
    case = Case(property="accuracy", inputs="randn", seqs=[(2, 9)], sinks=True)
    nan = torch.full([1], torch.nan)
    assert diagnosed(NeverSinks, case).cause == "sinks-ignored"
    assert diagnosed(NeverSinks, case, lambda x: x.with_options(sinks=nan)) == Diagnosis()


def test_a_row_of_a_later_copy_can_be_explained():
    case = Case(property="serving_sizes", inputs="randn", seqs=[(1, 9)], copies=3)
    failure = Failure("wrong-output", "", row=Row(2, 0, 0))
    assert (
        operations.of(case).explain(under_test(Model), case, failure, [], ["copies"]).cause
        == "many-rows"
    )


def test_pages_that_a_fork_shares_are_no_stale_state():
    case = Case(property="life_cycle", script=["admit 0 16", "fork 0 1 16", "step 0:1 1:1"])
    failure = helpers.verdict(SharedPagesReadOnce(), case).failures[0]
    found = operations.of(case).explain(
        under_test(SharedPagesReadOnce), case, failure, [], ["life_cycle"]
    )
    assert found.cause == "shared_prefix"


def test_a_hazard_that_only_the_smallest_case_needs_is_not_blamed(pool):
    case = Case(property="write", inputs="randn", seqs=[(20, 20)], hazards=["shuffled_pages"])
    found = finding(pool, TakesHeadsForThePageSize, case)
    assert "without shuffled_pages" in found.passes
    assert found.diagnosis.cause != "shuffled_pages"
    assert not any("only when" in line for line in found.diagnosis.lines)


def test_a_fault_in_every_row_is_not_blamed_on_the_empty_one(pool):
    found = finding(pool, AddsOne, Case(seqs=[(1, 0)]))
    assert found.diagnosis == Diagnosis()


@pytest.mark.sweep
@pytest.mark.parametrize("fault", [WrongNowAndThen, WrongMostTimes])
def test_an_intermittent_fault_is_called_that(pool, fault):
    cases = [Case(seqs=[(1, 40)], hazards=["shuffled_pages"], seed=n) for n in range(40)]
    found = finding(pool, fault, *cases)
    assert found.diagnosis.cause == "intermittent"
    assert found.diagnosis.lines[0].startswith("intermittent, ")
    assert found.passes == []


def test_a_failed_relation_shows_the_difference():
    backend = DependsOnItsNeighbours()
    case = Case(property="neighbours", inputs="randn", seqs=[(2, 9), (1, 5)])
    failure = helpers.verdict(backend, case).failures[0]
    assert failure.code == "answer-changed"
    drawn = picture(BackendUnderTest(backend, backend.capabilities), case, failure)
    assert (torch.tensor(drawn.excess) > 1).all()


def test_a_changed_input_is_explained_without_blaming_the_formula():
    case, tested = Case(property="accuracy", inputs="randn"), under_test(ScalesTheQueryInPlace)
    failure = helpers.verdict(tested.backend, case).failures[0]
    assert operations.of(case).explain(tested, case, failure, [], []).cause == "modified-input"
