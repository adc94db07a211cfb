"""The quick profile catches every planted fault, and no sound kernel."""

import pytest

from kvgate.runner.check import Settings, check
from kvgate.runner.protocol import Target
from tests.faults.registry import every_fault
from tests.faults.sound import SOUND
from tests.helpers import HAS_TRITON

FAULTS = every_fault()
# Caught, but with another cause or none. An entry that starts to be named must leave this list.
NOT_NAMED = set()


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_named(name, pool):
    if name.startswith("Triton") and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    result = check(pool, Target(FAULTS[name].target), Settings(fail_fast=True))
    assert result.findings, "a false pass"
    cause = result.findings[0].diagnosis.cause
    assert (cause in FAULTS[name].causes) == (name not in NOT_NAMED), cause


@pytest.mark.parametrize("kernel", SOUND, ids=lambda kernel: kernel.__name__)
def test_a_sound_kernel_passes_where_rounding_matters_most(kernel, pool):
    settings = Settings(properties=("accuracy", "extremes", "needles", "chunking"))
    result = check(pool, Target(f"{kernel.__module__}:{kernel.__name__}"), settings)
    assert result.findings == []
    assert result.cases > 300


@pytest.mark.parametrize("target", ["reference", "tests.faults.sound:AllAtOnce"])
def test_the_most_exact_and_the_least_exact_pass_everything(target, pool):
    result = check(pool, Target(target), Settings())
    assert (result.findings, result.skipped, result.passed) == ([], {}, True)
