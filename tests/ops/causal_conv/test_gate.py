"""The formula is a convolution, sound kernels pass the gate, and faulty ones do not."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import kvgate
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.causal_conv import Case
from kvgate.reference import causal_conv as reference
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.helpers import ROOT, codes, needs_triton, python, verdict
from tests.ops.causal_conv import kernels

MIXED = Case(
    property="conv_prefill",
    seqs=[(2, 0), (19, 30), (1, 1), (0, 4), (2, 9)],
    padding=1,
    bias=True,
    silu=True,
    hazards=["shuffled_slots", "nan_padding", "strided_rows"],
)
DECODE = MIXED.but(property="conv_decode", seqs=[(1, 9), (1, 0), (1, 2)], padding=0)


def in_process(backend):
    return Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities)))


def named_edges(backend, **settings):
    with in_process(backend) as pool:
        return check(pool, Target("kernel"), Settings(profile="edges", **settings))


def declaring(kernel, **changes):
    backend = kernel()
    backend.capabilities = dataclasses.replace(backend.capabilities, **changes)
    return backend


@pytest.mark.parametrize("width", [2, 4, 7])
def test_the_formula_in_chunks_is_torchs_convolution_of_the_whole(width):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).double() for shape in ((20, 5), (5, width), 5))
    whole = F.silu(F.conv1d(x.T, weight[:, None], bias, padding=width - 1, groups=5))
    state, outputs = torch.zeros(5, width - 1).double(), []
    for chunk in x.split([1, 2, 9, 1, 7]):
        outputs.append(reference.output(reference.windows(state, chunk), weight, bias, silu=True))
        state = reference.next_state(state, chunk)
    torch.testing.assert_close(torch.cat(outputs), whole.T[:20])
    assert torch.equal(state, x[1 - width :].T)


@pytest.mark.parametrize("kernel", [kernels.WithConv1d, kernels.RoundingEverywhere])
def test_a_sound_kernel_passes(kernel):
    result = named_edges(kernel())
    assert result.passed and result.cases > 150


@pytest.mark.parametrize("kernel", kernels.FAULTS)
def test_a_planted_fault_is_caught_and_named(kernel):
    backend = declaring(kernel, dims=[8], widths=[4], pad_slots=["minus_one"])
    finding = named_edges(backend, fail_fast=True, properties=["conv_prefill"]).findings[0]
    assert finding.diagnosis.cause == kernels.FAULTS[kernel]


def test_every_named_mistake_is_planted():
    operation, named = operations.of(MIXED), set()
    for case in (MIXED, MIXED.but(silu=False)):
        named |= {x.cause for x in operation.mistakes(operation.build(case), kvgate.Precision())}
    assert named <= set(kernels.FAULTS.values())


@pytest.mark.parametrize("hazards", [[], ["nan_padding"]])
@pytest.mark.parametrize("pad_slot", ["minus_one", "zero"])
def test_a_decode_that_writes_its_padding_is_caught(pad_slot, hazards):
    case = DECODE.but(pad_slot=pad_slot, hazards=hazards)
    assert codes(kernels.ClampsThePadSlot(), case) == ["stray-write"]


def test_weights_may_be_rounded_only_if_that_is_declared():
    class RoundsItsWeights(kernels.WithConv1d):
        def convolve(self, b, inputs):
            return super().convolve(dataclasses.replace(b, weight=b.weight.bfloat16()), inputs)

    case = MIXED.but(dtype="bfloat16", fp32_weights=True)
    assert codes(RoundsItsWeights(), case) == ["wrong-output"]
    declared = declaring(RoundsItsWeights, precision=kvgate.Precision(operands="bfloat16"))
    assert verdict(declared, case).status == "passed"


def test_a_step_of_nothing_but_padding_proves_nothing():
    assert verdict(kernels.WithConv1d(), DECODE.but(seqs=[(1, 0)])).status == "inconclusive"


def test_a_speculative_step_is_refused():
    with pytest.raises(ValueError, match="speculative"):
        Case(property="conv_decode", seqs=[(3, 20)])


def test_a_prefill_that_the_declaration_would_leave_unjudged_is_refused():
    with pytest.raises(ValueError, match="max_query_len=1"):
        kvgate.check_case(declaring(kernels.WithConv1d, max_query_len=1), DECODE)


def test_the_public_names_load_no_torch(tmp_path):
    code = "import kvgate, sys; kvgate.causal_conv.Capabilities(); print('torch' in sys.modules)"
    assert python("-c", code, cwd=tmp_path).stdout == "False\n"


@needs_triton
@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engines_kernels_pass_ordinary_cases(engine):
    if not (ROOT / ".venv/peers" / engine).is_dir():
        pytest.skip(f"no {engine}")
    target = Target(f"{engine}-conv", str(ROOT / ".venv/peers"))
    layer = {"dtype": "bfloat16", "pad_slot": "zero" if engine == "vllm" else "minus_one"}
    cases = [MIXED.but(**layer), DECODE.but(**layer), DECODE.but(**layer, width=5)]
    with Pool("cpu", workers=1) as pool:
        verdicts = pool.map(lambda worker, case: worker.run(target, case)[0], cases)
    with_width_5 = "passed" if engine == "vllm" else "failed"
    assert [each.status for each in verdicts] == ["passed", "passed", with_width_5]
