"""A kernel's own constants and branches choose further cases."""

import inspect
import itertools

import pytest

from kvgate import Capabilities, Case
from kvgate.core.choices import Choices
from kvgate.core.launches import Trace
from kvgate.properties.ops.attention.strategies import steered
from kvgate.reports import findings
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.workers.protocol import Target
from tests.helpers import needs_triton


def drawn(traced, count):
    cases = steered.on_tile_edges(Choices.seeded("0"), traced, Capabilities(), "needles", 999, True)
    return list(itertools.islice(cases, count))


def test_lengths_fall_on_and_beside_the_kernels_own_tile():
    traced = [(Case(seqs=[(1, 500)]), Trace({"attend": (208,)}))]
    remainders = {keys % 208 for case in drawn(traced, 40) for _, keys in case.seqs}
    assert {207, 0, 1} <= remainders <= {206, 207, 0, 1, 2, 3}


def test_a_rare_kernel_gets_the_cases():
    usual = [(Case(seqs=[(1, 9)], seed=n), Trace({"usual": (16,)})) for n in range(20)]
    rare = Case(seqs=[(1, 9)], head_size=96), Trace({"rare": (16,)})
    assert {case.head_size for case in drawn([*usual, rare], 19)} == {96}


@pytest.mark.sweep
@needs_triton
def test_a_rare_branch_is_reached_and_a_dead_one_is_reported(pool):
    from tests.runner import triton_kernels

    target = Target(f"{triton_kernels.__name__}:WrongInARareBranch")
    result = check(pool, target, Settings(properties=("serving_sizes",)))
    assert [finding.case.keys for finding in result.findings] == [1777]
    lines = inspect.getsource(triton_kernels).splitlines()
    dead = next(number for number, line in enumerate(lines, 1) if "never runs" in line)
    assert result.unreached == [f"triton_kernels.py:{dead}"]
    assert f"never ran: triton_kernels.py:{dead}" in "\n".join(findings.limits(result))
