"""A cause is true or absent: these faults each look like another."""

import random

import pytest
import torch

from kvgate import Case
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.diagnosis.picture import picture
from kvgate.runner.protocol import Target
from kvgate.runner.run import Run, Settings
from tests import helpers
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
