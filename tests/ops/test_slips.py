"""A slip in writing an operation is an error or a doubt, and never lets a wrong kernel pass."""

import dataclasses

import pytest
import torch

import kvgate
from kvgate.core.sizes import Sizes
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.expected import Expected
from kvgate.properties.memory.watched import layout_under
from kvgate.properties.operation import Mistake
from kvgate.properties.ops.causal_conv import Capabilities, Case
from kvgate.properties.ops.causal_conv.operation import Decode
from tests.helpers import codes, verdict
from tests.ops.causal_conv.kernels import WithConv1d

CASE = Case(property="conv_decode", seqs=[(1, 9), (1, 0), (1, 2)])


class NeverWrites(WithConv1d):
    def write(self, *_):
        pass


def with_slip(monkeypatch, slip):
    """Make the decode expect what `slip` returns, given the batch and the right expectations."""
    operation = operations.of(CASE)
    right = operation.expected
    monkeypatch.setattr(operation, "expected", lambda b, p: slip(b, *right(b, p)))


def in_place(batch, output, state):
    batch.conv_state[state.rows] = state.value.to(batch.conv_state.dtype)
    return output, state


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda b, output, state: [state], "expect output once, not 0"),
        (lambda b, output, state: [output], "expect conv_state once, not 0"),
        (lambda b, output, state: [output, state, state], "expect conv_state once, not 2"),
        (lambda b, *right: [*right, Expected("states", b.x)], "no result and no change"),
        (in_place, "changed conv_state: use a copy"),
    ],
)
def test_a_slip_in_what_is_expected_is_an_error(slip, words, monkeypatch):
    with_slip(monkeypatch, slip)
    with pytest.raises(TypeError, match=words):
        verdict(NeverWrites(), CASE)


@pytest.mark.parametrize("limit", [torch.inf, torch.nan, 1e9])
def test_a_useless_limit_on_one_tensor_makes_the_case_inconclusive(limit, monkeypatch):
    with_slip(monkeypatch, lambda b, out, state: [out, dataclasses.replace(state, limit=limit)])
    assert verdict(NeverWrites(), CASE).status == "inconclusive"


@pytest.mark.parametrize("names", [("convstate",), "conv_state"])
@pytest.mark.parametrize("attribute", ["changes", "pools", "always_dense"])
def test_a_tensor_that_the_batch_lacks_is_refused(attribute, names):
    with pytest.raises(TypeError, match=r"did you mean 'conv_state'|add a comma"):
        type("Slip", (Decode,), {attribute: names})()


@pytest.mark.parametrize("slip", [{"INPUTS": "randn"}, {"HAZARDS": {"a": "words"}}])
def test_a_malformed_class_of_cases_is_refused(slip):
    with pytest.raises(TypeError, match=next(iter(slip))):
        type("Slip", (Case,), slip)


def test_a_capability_that_narrows_no_field_is_refused():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Slip(Capabilities):
        channels: Sizes = None

    with pytest.raises(TypeError, match="channels narrows nothing"):
        Slip()


def test_a_mistake_may_change_other_rows_than_the_right_answer(monkeypatch):
    class ClearsTheLastSlot(WithConv1d):
        def conv_decode(self, b):
            output = super().conv_decode(b)
            b.conv_state[-1] = 0
            return output

    def mistakes(batch, precision):
        _, state = operation.expected(batch, precision)
        for cause, slot in (("first-cleared", 0), ("last-cleared", -1)):
            rows = torch.cat([state.rows, torch.tensor([slot])])
            value = torch.cat([state.value, 0 * state.value[:1]])
            yield Mistake(cause, "", [Expected("conv_state", value, rows=rows)])

    operation, backend = operations.of(CASE), ClearsTheLastSlot()
    monkeypatch.setattr(operation, "mistakes", mistakes)
    assert codes(backend, CASE) == ["stray-write"]
    result = operation.check(BackendUnderTest(backend, backend.capabilities), CASE)
    assert [each.cause for each in result.reproducing()] == ["last-cleared"]


def test_uneven_strides_give_two_like_tensors_other_gaps_along_each_outer_axis():
    x = torch.zeros(3, 4, 5).transpose(1, 2)
    first, second = (layout_under(["uneven_strides"], x, False, n)[0].strides for n in (0, 1))
    assert (first, second) == ((100, 1, 21), (180, 1, 37))


def test_capture_saves_tensors_that_do_not_fit_together_and_only_warns(tmp_path):
    batch = operations.of(CASE).build(CASE)
    batch.state_indices[0] = 1000
    given = {"operation": "conv_decode", "after": {"conv_state": batch.conv_state}, **vars(batch)}
    with pytest.warns(match="cannot be judged or replayed"):
        assert kvgate.capture(tmp_path / "a", batch.x, only_if_wrong=True, **given)
    assert (tmp_path / "a").exists()
