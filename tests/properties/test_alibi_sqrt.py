"""Square-root ALiBi: its formula, and the gate's use of it."""

import math

import pytest
import torch

import kvgate
from kvgate.reference.attention import Options, attend
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.workers.protocol import Target
from tests.faults.model import Model


class Linear(Model):
    capabilities = kvgate.Capabilities(features={"alibi_sqrt", "non_causal", "softcap"})


class Sound(Linear):
    def biased(self, b, scores, pos, index):
        if not b.alibi_sqrt:
            return super().biased(b, scores, pos, index)
        return scores - b.alibi_slopes[:, None, None] * self.distance(pos, index).sqrt()

    def distance(self, pos, index):
        return (pos - index).clamp(min=0)


class BiasesLaterKeys(Sound):
    def distance(self, pos, index):
        return (pos - index).abs()


def test_the_bias_follows_the_softcap_and_spares_later_keys():
    ones = torch.ones(7, 1, 1)
    options = Options(3.0, False, softcap=2.0, alibi_slopes=torch.tensor([0.5]), alibi_sqrt=True)
    logits = attend(ones[:1], ones, ones, torch.tensor([4]), options).logits
    wanted = [2 * math.tanh(1.5) - 0.5 * math.sqrt(distance) for distance in (4, 3, 2, 1, 0, 0, 0)]
    assert logits.flatten().tolist() == pytest.approx(wanted)


def run(pool, name):
    settings = Settings(properties=["accuracy"], fail_fast=True)
    return check(pool, Target(f"{__name__}:{name}"), settings)


@pytest.mark.sweep
def test_a_sound_kernel_passes(pool):
    result = run(pool, "Sound")
    assert result.passed and result.coverage["features"]["alibi_sqrt"] > 10


@pytest.mark.sweep
def test_faulty_ones_are_shrunk_to_the_feature(pool):
    assert run(pool, "Linear").findings[0].diagnosis.cause == "alibi-linear"
    case = run(pool, "BiasesLaterKeys").findings[0].case
    assert case.features == {"alibi", "alibi_sqrt", "non_causal"}
