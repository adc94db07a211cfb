"""The interpreter runs code that cannot compile, so compile it too."""

import pytest
import triton

from kvgate import Case
from kvgate.ports.compiling import compile_for
from kvgate.runner import protocol
from kvgate.runner.pool import Absent, Pool
from kvgate.runner.protocol import Target
from kvgate.runner.run import Progress
from tests.helpers import ROOT

FP8 = {"kv_dtype": "float8_e4m3fn", "fp8_query": True}


@pytest.fixture(scope="module")
def hopper():
    """A worker with Triton 3.6, the version that the Hopper kernel is used with."""
    with pytest.MonkeyPatch.context() as patch:
        if not triton.__version__.startswith("3.6."):
            if not (folder := ROOT / ".venv/triton-3.6").is_dir():
                pytest.skip("Triton 3.6 is not at hand: run `make peers`")
            patch.syspath_prepend(folder)
        pool = Pool(Absent("sm90"), 1)
    with pool:
        yield pool


def compiled(target, gpu, layers=1):
    return compile_for(Target(target), [gpu], layers, 1, Progress())


def test_our_kernels_compile_and_fit_the_smallest_chip():
    result = compiled("triton", "gfx942", layers=2)
    assert result.passed, result.findings
    assert {"attend", "merge", "_schedule", "_write"} <= {row[1] for row in result.sections[0].rows}
    assert "compiled and not run" in result.caveats[-1]


@pytest.mark.parametrize("layer", [{"window": 9, "head_size": 192}, FP8])
def test_the_hopper_kernel_is_reached_and_compiles(layer, hopper):
    case = Case(head_size=128, seqs=((300, 300),), kv_heads=40).but(**layer)
    answer = hopper.ask(protocol.Compile(Target("triton"), case), protocol.Compiled)
    assert (answer.stopped, [x.failure for x in answer.binaries if x.failure]) == (None, [])
    assert "attend_hopper" in [binary.kernel for binary in answer.binaries]


@pytest.mark.parametrize(
    ("target", "layer"),
    [
        ("triton-sparse", {"topk": 64, "cp_ranks": 2, "row_format": "nvfp4_4over6"}),
        (
            "triton-indexer",
            {"property": "indexer_topk", "head_size": 128, "row_format": "fp8_indexer"},
        ),
        ("triton-indexer", {"property": "compress", "seqs": [(1, 4)]}),
    ],
)
def test_the_sparse_kernels_compile(target, layer, hopper):
    answer = hopper.ask(protocol.Compile(Target(target), Case(**layer)), protocol.Compiled)
    assert (answer.stopped, [x.failure for x in answer.binaries if x.failure]) == (None, [])
    assert len(answer.binaries) >= 2


@pytest.mark.sweep
def test_errors_and_hunger_are_reported():
    result = compiled("tests.ports.hungry:faulty", "sm86")
    codes = {finding.failure.code for finding in result.findings}
    assert codes == {"compile-error", "too-much-shared-memory"}


@pytest.mark.sweep
def test_too_much_tensor_memory_is_refused():
    result = compiled("tests.ports.hungry:wide_accumulator", "sm100")
    assert [finding.failure.code for finding in result.findings] == ["too-much-tensor-memory"]


@pytest.mark.sweep
def test_a_target_without_triton_kernels_does_not_pass():
    assert "no Triton kernel" in compiled("reference", "sm90").error
