"""A plan that outlives its step gives the right result or NaN, whoever changed the lengths."""

import pytest
import torch

from kvgate.kernels.schedule import MOST_STREAMS
from tests.kernels.steps import UNTOUCHED, Layer, Step

SEQS = [(1, 900), (40, 70), (1, 15), (0, 0)]  # the first is split, and the last is padding
LAYERS = [Layer(), Layer(window=600), Layer(window=20), Layer(table="csr")]


@pytest.mark.parametrize("layer", LAYERS, ids=["plain", "long-window", "short-window", "csr"])
def test_a_plan_follows_sequences_that_gain_or_lose_keys(layer, device):
    step = Step(layer, SEQS, device)
    plan = step.plan()
    assert any(each.merges[:, 1].any() for each in plan.schedules) == (layer.window != 20)
    for keys in ((901, 71, 16, 0), (1024, 200, 1, 0), (130, 40, 300, 9)):
        step.become([(queries, n) for (queries, _), n in zip(SEQS, keys, strict=True)])
        step.attend(plan)
        step.assert_right()


def test_the_newest_key_is_read_under_inference_mode(device):
    with torch.inference_mode():
        step = Step(Layer(), [(1, 5)], device)
        plan = step.plan()
        step.lens += 1
        step.attend(plan)
        step.assert_right()


@pytest.mark.parametrize(
    ("queries", "changed"),
    [
        ((1, 40, 1, 1), [3]),  # padding, which has no item, becomes a sequence
        ((0, 40, 1, 0), [0]),  # a split sequence leaves, and the others move up
        ((2, 40, 0, 0), [0, 2]),
        ((1, 1, 40, 0), [1, 2]),  # as many tokens as before
    ],
)
@pytest.mark.parametrize("table", ["dense", None])
def test_a_sequence_with_other_queries_than_planned_is_nan(table, queries, changed, device):
    step = Step(Layer(table=table), SEQS, device)
    plan = step.plan()
    step.become([(q, max(q, n)) for q, (_, n) in zip(queries, SEQS, strict=True)])
    step.attend(plan)
    step.assert_right(but_nan=changed)


def test_a_change_is_found_in_a_long_batch_that_was_all_padding(device):
    step = Step(Layer(), [(0, 0)] * 140, device, most_keys=16)
    plan = step.plan()
    step.become([(0, 0)] * 139 + [(1, 3)])
    step.attend(plan)
    step.assert_right(but_nan=[139])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_an_fp8_output_shows_nan_too(dtype, device):
    step = Step(Layer(), [(1, 5), (0, 0)], device)
    plan, output = step.plan(), torch.zeros_like(step.output).to(dtype)
    step.become([(1, 5), (1, 5)])
    step.attend(plan, output=output, output_scale=torch.ones((), device=device))
    assert output.float().isnan().flatten(1).all(1).tolist() == [False, True, False]


def test_what_the_host_can_see_is_refused_by_name(device):
    step = Step(Layer(), [(1, 5), (1, 9)], device)
    plan, scale = step.plan(), torch.ones((), device=device)
    with pytest.raises(ValueError, match="int8 output has no NaN"):
        step.attend(plan, output=step.output.to(torch.int8), output_scale=scale)
    with pytest.raises(ValueError, match="the plan was made for"):
        Step(Layer(), [(2, 5)], device).attend(plan)
    step.starts[2] = 1
    with pytest.raises(ValueError, match="query_start_loc has changed"):
        step.attend(plan)
    assert (step.output == UNTOUCHED).all()


def test_every_stream_has_cleared_counters(device):
    (schedule,) = Step(Layer(), [(1, 5)], device).plan().schedules
    assert len(schedule.counters) == MOST_STREAMS
    assert not schedule.counters.any()
