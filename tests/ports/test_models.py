"""Real weights. They are downloaded once, and without them these tests are skipped."""

from dataclasses import replace

import pytest

from kvgate import Case
from kvgate.adapters.oracle import Reference
from kvgate.ports import model
from kvgate.runner.protocol import RunModel, Target
from kvgate.runner.run import Settings

pytest.importorskip("transformers")


class WrongFromTheThirdLayer(Reference):
    calls = 0

    def forward(self, b):
        self.calls += 1
        return super().forward(replace(b, scale=b.scale * (1.5 if self.calls > 2 else 1)))


def run(pool, target):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    request = RunModel(Target(target), name, Case(), None, None, 1)
    result = model.run(pool, request, Settings())
    if "cannot load" in str(result.error):
        pytest.skip(result.error)
    return result


def test_every_layer_is_judged(pool):
    result = run(pool, "tests.faults.sound:AllAtOnce")
    assert (result.passed, result.cases) == (True, 6)


def test_the_first_layer_that_departs_is_named(pool):
    result = run(pool, f"{__name__}:WrongFromTheThirdLayer")
    assert not result.passed
    assert "layer.2.attention" in dict(result.sections[0].rows)["first to depart"]


def test_a_target_that_takes_no_layer_does_not_pass(pool):
    result = run(pool, "tests.runner.targets:Small")
    assert (result.passed, "nothing was checked" in result.error) == (False, True)
