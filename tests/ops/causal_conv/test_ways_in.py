"""The convolution has every way in to the gate, though it has no code for any of them."""

import copy
import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file, save_file

import kvgate
from kvgate.adapters.loading import load
from kvgate.ports import manifest
from kvgate.ports.verify import verify
from kvgate.properties import operations
from kvgate.runner import captures
from kvgate.runner.run import Settings
from kvgate.runner.search.campaign import Campaign
from kvgate.runner.search.fuzz import fuzz
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.protocol import Target
from tests.helpers import ROOT, codes
from tests.ops.causal_conv import kernels
from tests.ops.causal_conv.test_gate import DECODE, MIXED, declaring, in_process, named_edges
from tests.ports.in_process import kvgate_here
from tests.runner.test_fuzz import Until


def called(kernel, case):
    """Return the output of one call, and the keywords of `assert_close` for it."""
    before = operations.of(case).build(case)
    batch = copy.deepcopy(before)
    output = getattr(kernel(), case.property)(batch)
    after = {"conv_state": batch.conv_state}
    return output, {"operation": case.property, "after": after, **vars(before)}


def test_hypothesis_passes_a_sound_kernel_and_fails_a_faulty_one():
    def search(kernel):
        @settings(max_examples=25, derandomize=True, database=None, phases=["generate"])
        @given(kvgate.strategies.cases(kernel, dims=[8]))
        def test(case):
            kvgate.check_case(kernel, case)

        test()

    search(kernels.RoundingEverywhere)
    with pytest.raises(kvgate.Mismatch, match="taps-reversed"):
        search(kernels.FlipsTheFilter)


def test_fuzzing_finds_a_fault_and_shrinks_it(tmp_path):
    until = Until(lambda result: result.findings and result.findings[0].diagnosis.cause)
    with in_process(declaring(kernels.IgnoresTheFlag, dims=[8])) as pool:
        campaign = Campaign(tmp_path, None, "kernel")
        result = fuzz(pool, Target("kernel"), Settings(), campaign, 60, until)
    finding = result.findings[0]
    assert (finding.diagnosis.cause, finding.case.tokens) == ("stale-state", 1)


@pytest.mark.parametrize("case", [MIXED, DECODE], ids=["prefill", "decode"])
def test_assert_close_judges_the_output_and_the_whole_pool(case):
    output, keywords = called(kernels.RoundingEverywhere, case)
    kvgate.assert_close(output, **keywords)
    for kernel, words in [
        (kernels.DropsTheBias, "cause: bias-ignored"),
        (kernels.PadsAShortChunkWithZeros, "cause: history-dropped"),
        (kernels.ClampsThePadSlot, r"changed conv_state\[0, "),
    ]:
        output, keywords = called(kernel, case)
        with pytest.raises(kvgate.Mismatch, match=words):
            kvgate.assert_close(output, **keywords)


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        (DECODE, {"num_accepted_tokens": [1, 1, 1]}, "num_accepted_tokens"),
        (DECODE, {"conv_state": torch.zeros(5, 64, 5).half()}, "speculative"),
        (DECODE, {"x": torch.zeros(6, 64).half()}, "speculative"),
        (DECODE, {"query_start_loc": [0, 1, 2, 3]}, "takes neither"),
        (DECODE, {"state_indices": [1, 1, -1]}, "distinct"),
        (DECODE, {"state_indices": [1, 2, -2]}, "distinct"),
        (DECODE, {"state_indices": [0, 1, 2]}, "not finite"),
        (DECODE, {"conv_state": torch.zeros(5, 64, 3)}, "must share"),
        (DECODE, {"silu": "none"}, "silu cannot be"),
        (DECODE, {"weight": None}, "weight must be a tensor"),
        (MIXED, {"has_initial_state": None}, "needs"),
        (MIXED, {"query_start_loc": [0, 2, 21, 22, 22, 99]}, "must rise"),
    ],
)
def test_tensors_that_have_no_right_answer_are_refused(case, changes, words):
    output, keywords = called(kernels.WithConv1d, case)
    with pytest.raises((TypeError, ValueError), match=words):
        kvgate.assert_close(output, **keywords | changes)


def test_a_capture_replays_in_its_own_layout_and_only_where_it_is_declared(tmp_path):
    def replayed(backend):
        with in_process(backend) as pool:
            return replay(pool, Target("kernel"), {path: captures.load(path)})

    path, case = tmp_path / "call.safetensors", MIXED.but(state_layout="sd", hazards=[])
    output, keywords = called(kernels.WithConv1d, case)
    assert not kvgate.capture(path, output, only_if_wrong=True, **keywords)
    output, keywords = called(kernels.AssumesOneLayout, case)
    assert kvgate.capture(path, output, only_if_wrong=True, **keywords)

    assert replayed(kernels.AssumesOneLayout()).findings[0].diagnosis.cause == "state-transposed"
    assert replayed(kernels.WithConv1d()).passed
    undeclared = replayed(declaring(kernels.AssumesOneLayout, state_layouts=["ds"]))
    assert not undeclared.passed and not undeclared.findings


def test_a_port_is_judged_through_a_pack(tmp_path):
    words = "operation=causal_conv", "dims=8", "widths=4", "dtypes=bf16", "features=bias,silu"
    options = [f"--declare={word}" for word in words]
    run = kvgate_here("export", "--out=.", "--max-size=1", *options, cwd=tmp_path)
    assert run.exit_code == 0, run.output

    def verified(backend):
        for case, entry in manifest.load(tmp_path).entries.items():
            batch = kvgate.causal_conv.Batch(**load_file(tmp_path / entry.inputs))
            output = getattr(backend, case.property)(batch)
            save_file({"output": output, "conv_state": batch.conv_state}, tmp_path / entry.outputs)
        return verify(tmp_path)

    assert verified(kernels.WithConv1d()).passed
    assert verified(kernels.AlsoClearsTheLastSlot()).findings[0].failure.code == "stray-write"


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_port_in_c_is_judged(tmp_path):
    def built(name, *flags):
        source, library = Path(__file__).with_name("port.c"), tmp_path / name
        options = ["-shared", "-fPIC", f"-I{ROOT / 'kvgate'}", *flags]
        subprocess.run(["cc", *options, source, "-lm", "-o", library], check=True)
        return load(str(library))

    assert named_edges(built("sound.so")).passed
    case = MIXED.but(dtype="float32", dim=8, hazards=[])
    assert codes(built("buggy.so", "-DBUGGY"), case) == ["wrong-output"]


def test_a_kernel_may_take_numpys_arrays():
    class InNumpy(kvgate.causal_conv.Backend):
        capabilities = dataclasses.replace(kernels.EVERYTHING, arrays="numpy")

        def conv_decode(self, b):
            arrays = {name: x for name, x in vars(b).items() if hasattr(x, "shape")}
            batch = dataclasses.replace(b, **{n: torch.from_numpy(x) for n, x in arrays.items()})
            return kernels.WithConv1d().conv_decode(batch).numpy()

    kvgate.check_case(InNumpy, DECODE)


def test_the_manuals_examples_run():
    page = (ROOT / "docs/causal-conv.md").read_text(encoding="utf-8")
    defined = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)), defined)
    kvgate.check_case(defined["MyConv"], MIXED)
    kvgate.check_case(defined["MyConv"], DECODE)
