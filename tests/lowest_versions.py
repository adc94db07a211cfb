"""Each dependency does its job at the lowest version that pyproject.toml allows.

Only `make lowest` runs this file. It adds the extras `engines` and `model` one at a time, after the
other tests, because their transformers raises other packages above their floors.
"""

import tomllib
from importlib.metadata import version
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from packaging.requirements import Requirement
from packaging.version import Version
from safetensors.torch import load_file

import kvgate
from kvgate import Capabilities, Case, strategies
from kvgate.properties.arrays import as_tensor
from kvgate.runner.workers.protocol import Target
from tests import helpers
from tests.faults.in_visibility import WindowInclusive
from tests.faults.model import Model
from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PEERS = str(ROOT / ".venv/peers")
DECODE = Case(
    property="accuracy", inputs="randn", dtype="bfloat16", head_size=128, seqs=[(1, 40), (1, 7)]
)
MIXED = DECODE.but(seqs=[(1, 9), (5, 40), (3, 3)], gqa_ratio=2)
FP8 = MIXED.but(kv_dtype="float8_e4m3fn", k_scale=0.125, v_scale=0.5)


class InNumpy(kvgate.Backend):
    """NumPy has bfloat16 and fp8 only through ml_dtypes."""

    capabilities = Capabilities(arrays="numpy", kv_dtypes={"auto", "float8_e4m3fn"})

    def forward(self, b):
        assert (b.query.dtype.name, b.key_cache.dtype.name) == ("bfloat16", "float8_e4m3fn")
        for name, array in vars(b).items():
            setattr(b, name, as_tensor(array))
        return Model().forward(b)[0]


def assert_at_their_floors(requirements):
    for requirement in map(Requirement, requirements):
        floors = [Version(x.version) for x in requirement.specifier if x.operator == ">="]
        assert floors == [Version(version(requirement.name))], requirement


def assert_passes(pool, target, case):
    (ran,) = pool.map(lambda worker, each: worker.run(target, each), [case])
    assert ran.verdict.status == "passed", ran.verdict


def test_each_dependency_is_at_its_floor():
    assert_at_their_floors(PROJECT["dependencies"])
    # `dev` holds the project's own tools, and FlashInfer-Bench builds only for a GPU.
    for name in EXTRAS.keys() - {"dev", "flashinfer-bench", "engines", "model"}:
        assert_at_their_floors(EXTRAS[name])


def test_the_command_line_finds_a_fault_reports_it_and_replays_it(tmp_path):
    target = "tests.faults.in_visibility:WindowInclusive"
    run = helpers.kvgate("check", target, "--property=needles", "-x", "-n1", cwd=tmp_path)
    assert (run.returncode, "window-off-by-one" in run.stdout) == (1, True), run.stderr
    out = tmp_path / ".kvgate"
    for report in ("report.html", "summary.md"):
        assert "window-off-by-one" in (out / report).read_text("utf-8")
    assert ElementTree.parse(out / "junit.xml").find(".//failure") is not None
    (case,) = out.glob("failures/*.json")
    assert helpers.kvgate("replay", "reference", case, cwd=tmp_path).returncode == 0


def test_an_e4m3fnuz_pack_is_exported_and_verified(tmp_path):
    declared = "kv_dtypes=float8_e4m3fnuz", "page_sizes=16", "head_sizes=16", "gqa_ratios=1"
    options = "--out=pack", "--max-size=1", *(f"--declare={each}" for each in declared)
    run = helpers.kvgate("export", *options, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    inputs = load_file(next(tmp_path.glob("pack/*.in.safetensors")))
    assert inputs["key_cache"].dtype == torch.float8_e4m3fnuz
    helpers.run_as_port(Model(), tmp_path / "pack")
    run = helpers.kvgate("verify", "pack", cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr


def test_given_draws_cases_that_pass_a_sound_kernel_and_fail_a_faulty_one():
    windowed = strategies.cases(Capabilities(requires={"window"}), properties=["visibility"])

    def check(kernel):
        @given(windowed)
        def test(case):
            kvgate.check_case(kernel, case, device="cpu")

        test()

    check(Model())
    with pytest.raises(kvgate.Mismatch, match="window-off-by-one"):
        check(WindowInclusive())


def test_a_gate_runs_under_pytest_and_xdist(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import kvgate\nfrom tests.faults.model import Model\ntest_mine = kvgate.gate(Model)\n"
    )
    run = helpers.python("-m", "pytest", "-p", "kvgate.plugin", "-n1", "-k", "repeat", cwd=tmp_path)
    assert "1 passed" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("target", "case"),
    [
        (Target("triton"), FP8),
        (Target("vllm-triton", PEERS), FP8),  # these two need no extra
        (Target("sglang", PEERS), MIXED),
        (Target("pallas"), DECODE),
        (Target("openvino"), MIXED.but(dtype="float32", page_size=32)),
        (Target(f"{__name__}:InNumpy"), FP8),
    ],
    ids=lambda each: getattr(each, "name", "case"),
)
def test_a_target_passes_a_case(target, case, pool):
    assert_passes(pool, target, case)


def test_the_engines_extra(pool):
    assert_at_their_floors(EXTRAS["engines"])
    assert_passes(pool, Target("vllm/TRITON_ATTN", PEERS), FP8)
    assert_passes(pool, Target("sglang/triton", PEERS), MIXED)


def test_the_model_extra(pool):
    assert_at_their_floors(EXTRAS["model"])
    assert_passes(pool, Target("transformers-sdpa"), MIXED)
