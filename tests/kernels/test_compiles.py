"""The interpreter runs code that cannot compile, so compile it too."""

from contextlib import contextmanager

import pytest
import triton

from kvgate import Case
from kvgate.ports.compiling import compile_for
from kvgate.runner.run import Progress
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import CompileOnly, Pool
from kvgate.runner.workers.protocol import Target
from tests.helpers import OLDER_TRITONS, folder_of_triton

FP8 = {"kv_dtype": "float8_e4m3fn"}
PREFILL = Case(dtype="bfloat16", head_size=128, seqs=((300, 300),), kv_heads=40)
MLA = Case(dtype="bfloat16", head_size=576, value_size=512, latent=True, seqs=((1, 300),))
DECODES = PREFILL.but(seqs=((1, 20),) * 8, gqa_ratio=8)
HOPPER = [
    ("triton", PREFILL.but(window=9, head_size=192, value_size=128), "attend_hopper"),
    ("triton", PREFILL.but(head_size=64, kv_heads=2, seqs=((1024, 1024),)), "attend_hopper"),
    ("triton", PREFILL.but(**FP8), "attend_hopper"),
    ("triton", PREFILL.but(**FP8, fp8_query=True), "attend_hopper"),
    ("triton", PREFILL.but(**FP8, kv_heads=2, gqa_ratio=16), "decode_pages"),
    ("triton", PREFILL.but(**FP8, seqs=((1, 300),)), "attend_narrow"),
    ("triton", MLA, "attend_latent"),
    ("triton", MLA.but(**FP8, gqa_ratio=32), "attend_latent"),
    ("triton", MLA.but(**FP8, gqa_ratio=16), "attend_narrow"),
    ("triton-sparse", MLA.but(topk=128, row_format="fp8_ds_mla", variant="slots"), "attend_latent"),
]
MOST_SPILLED = 64  # bytes. Tens are values that are set aside outside the loops.


@contextmanager
def worker_with(version):
    with pytest.MonkeyPatch.context() as patch:
        if not triton.__version__.startswith(f"{version}."):
            patch.syspath_prepend(folder_of_triton(version))
        pool = Pool(CompileOnly("sm90"), 1)
    with pool:
        yield pool


@pytest.fixture(scope="module")
def oldest_triton():
    with worker_with("3.6") as pool:
        yield pool


def binaries_of(pool, target, case):
    answer = pool.ask(protocol.Compile(Target(target), case), protocol.Compiled)
    assert (answer.stopped, [x.failure for x in answer.binaries if x.failure]) == (None, [])
    return answer.binaries


def compiled(target, gpu, layers=1):
    return compile_for(Target(target), [gpu], layers, 1, Progress())


def test_our_kernels_compile_and_fit_the_smallest_chip():
    result = compiled("triton", "gfx942", layers=2)
    assert result.passed, result.findings
    assert {"attend", "merge", "_schedule", "_write"} <= {row[1] for row in result.sections[0].rows}
    assert "compiled and not run" in result.caveats[-1]


@pytest.mark.parametrize(
    "version",
    [
        pytest.param(OLDER_TRITONS[0], marks=pytest.mark.sweep),
        *(
            pytest.param(x, marks=[pytest.mark.sweep, pytest.mark.outside_ci])
            for x in OLDER_TRITONS[1:]
        ),
        "3.9",
    ],
)
def test_the_hopper_kernels_are_reached_and_hardly_spill(version):
    with worker_with(version) as pool:
        about = pool.ask(protocol.Describe(Target("triton")), protocol.Description)
        assert about.versions["triton"].startswith(version)
        for target, case, kernel in HOPPER:
            spills = [x.spills for x in binaries_of(pool, target, case) if x.kernel == kernel]
            assert spills and max(spills) <= MOST_SPILLED, (case, spills)
        portable = [x for x in binaries_of(pool, "triton", DECODES) if x.kernel == "attend"]
        assert portable and all(0 < x.registers <= 128 for x in portable)  # four fit on an SM
        planned = binaries_of(pool, "triton", DECODES.but(property="plan"))
        assert "merge" in {x.kernel for x in planned}  # only this one holds the check of a plan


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
def test_the_sparse_kernels_compile(target, layer, oldest_triton):
    assert len(binaries_of(oldest_triton, target, Case(**layer))) >= 2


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
