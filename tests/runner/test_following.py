"""The gate finds faults behind thresholds that only the target's own code knows."""

import functools

import pytest
import torch

from kvgate.core.comparisons import Recording
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.protocol import Target

FAULTS = "tests.faults.behind_thresholds"


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return 2 * function(*arguments)

    return wrapper


class Launcher:
    @staticmethod
    @doubled
    def splits(keys, heads, evaluated):
        if 100 < keys <= evaluated.pop() and (heads, 2) != (8, 2) and heads not in (5, 6):
            return min(keys // 64, 16)
        return len("%d" % keys)  # noqa: UP031


def recorded(*arguments):
    for _ in range(2):  # The first call finds the file.
        recording = Recording()
        with recording.during():
            result = Launcher.splits(*arguments, [900])
    assert recording.is_complete
    return result, {(x.site.text, x.left, x.right) for x in recording.comparisons}


def test_operands_are_recorded_and_no_result_changes():
    code = Launcher.splits.__wrapped__.__code__
    result, made = recorded(torch.tensor(700), 3)
    assert result == Launcher.splits(700, 3, [900]) == 20
    assert made == {
        ("100 < keys", 100, 700),
        ("keys <= evaluated.pop()", 700, 900),
        ("(heads, 2) != (8, 2)", 3, 8),
        ("heads not in (5, 6)", 3, 5),
        ("heads not in (5, 6)", 3, 6),
        ("keys // 64", 700, 64),
        ("min(keys // 64, 16)", 10, 16),
    }
    assert Launcher.splits.__wrapped__.__code__ is code


def test_a_condition_that_python_skips_is_not_recorded():
    assert recorded(70, 3) == (4, {("100 < keys", 100, 70)})


def run(pool, name, *properties):
    settings = Settings(properties=properties, fail_fast=True, effort=Effort(findings=0))
    return check(pool, Target(f"{FAULTS}:{name}"), settings)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "properties"),
    [
        ("OneAlignmentOfTheWindow", ["serving_sizes"]),
        ("OneLengthOfAnEncoder", Settings().properties),
        ("OneLongFp8Prompt", ["serving_sizes"]),
        ("SeveralExactSizes", ["serving_sizes"]),
        ("WorkOfTheWholeBatch", ["serving_sizes"]),
        ("CrowdedAndLong", ["serving_sizes"]),
        ("EqualAndLongOnOneLayer", ["serving_sizes"]),
        ("PastAGapInTheDeclaredSizes", ["serving_sizes"]),
        ("SplitsOnlyWhileTheGpuHasRoom", ["neighbours"]),
        ("StaleAcrossASize", ["serving_sizes", "life_cycle"]),
        ("KeysEndWithTheQuerysTile", ["visibility"]),
        ("BinOverflows", ["indexer_topk"]),
    ],
)
def test_a_fault_for_which_no_case_was_written_is_caught(pool, name, properties):
    (finding,) = run(pool, name, *properties).findings
    assert finding.failure.code in ("wrong-output", "wrong-selection", "bits-changed")


@pytest.mark.sweep
def test_a_sound_kernel_passes_and_its_unreachable_condition_is_listed(pool):
    result = run(pool, "Sound", "serving_sizes")
    assert result.passed and sum(result.swept.values()) > 400
    assert [line for line in result.never_met if line.endswith("b.max_seq_len > 3000000")]


@pytest.mark.sweep
def test_a_kernel_that_obeys_an_arbitrary_mask_passes(pool):
    result = run(pool, "ObeysTheMask", "visibility", "reuse", "neighbours")
    assert result.passed and result.coverage["features"]["custom_mask"] > 20
