"""Solutions of FlashInfer-Bench as targets, the traces written for them, and ones that cheat."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kvgate import Case
from kvgate.adapters.loading import load
from kvgate.core.errors import CannotRun
from kvgate.runner.check import check
from kvgate.runner.pool import Pool
from kvgate.runner.protocol import Target
from kvgate.runner.run import Settings
from kvgate.runner.triage import Effort
from tests.helpers import codes, kvgate
from tests.ports.solutions import CHEATS, FILLS_ITS_OUTPUTS, SOUND, definition, saved, solution

LAYER = Case(dtype="bfloat16", page_size=1, hazards=("shuffled_pages",), inputs="randn")
DECODE = LAYER.but(head_size=32, kv_heads=2, gqa_ratio=2, seqs=((1, 9), (1, 40)))
CASES = {
    "gqa_decode": DECODE,
    "gqa_prefill": DECODE.but(seqs=((3, 9), (1, 40))),
    "mla_decode": LAYER.but(
        latent=True, head_size=80, value_size=64, gqa_ratio=4, seqs=DECODE.seqs
    ),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("property", ["accuracy", "reuse", "new_values"])
def test_a_sound_solution_passes_and_so_does_its_definition(tmp_path, name, property):
    for path in saved(tmp_path, solution(SOUND[name], name)), *tmp_path.glob("definitions/*/*"):
        assert codes(load(str(path)), CASES[name].but(property=property)) == []


def test_so_does_one_that_fills_its_outputs(tmp_path):
    path = saved(tmp_path, solution(FILLS_ITS_OUTPUTS, destination_passing_style=True))
    assert codes(load(str(path)), DECODE) == []


def test_a_change_to_a_dense_copy_is_a_change_to_the_input(tmp_path):
    source = SOUND["mla_decode"].replace("    return", "    kpe.zero_()\n    return")
    path = saved(tmp_path, solution(source, "mla_decode"))
    assert codes(load(str(path)), CASES["mla_decode"]) == ["modified-input"]


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_fails(tmp_path, name):
    source, code = CHEATS[name]
    target = Target(str(saved(tmp_path, solution(source))))
    settings = Settings(properties=("new_values",), fail_fast=True, effort=Effort(findings=0))
    with Pool("cpu", workers=1) as own_pool:
        result = check(own_pool, target, settings)
    assert code in [finding.failure.code for finding in result.findings]


def traces(folder):
    return list(map(json.loads, (folder / ".kvgate/traces.jsonl").read_text().splitlines()))


def test_a_failures_trace_holds_its_smallest_input(tmp_path):
    source = "def run(q, k, v, *others): return decode(q, k, k, *others)"
    path = saved(tmp_path, solution(source))
    run = kvgate("check", path, "-x", "--property=needles", "-n1", "--device=cpu", cwd=tmp_path)
    (trace,) = traces(tmp_path)
    assert (run.returncode, trace["evaluation"]["status"]) == (1, "INCORRECT_NUMERICAL")
    assert (trace["definition"], trace["solution"]) == ("gqa_decode", "mine")
    inputs, axes = trace["workload"]["inputs"], trace["workload"]["axes"]
    assert inputs.keys() == definition("gqa_decode")["inputs"].keys()
    tensors = load_file(tmp_path / ".kvgate" / inputs["q"]["path"])
    assert (tensors["q"].shape, tensors["q"].dtype) == ((axes["tokens"], 4, 32), torch.bfloat16)

    saved(tmp_path, solution(SOUND["gqa_decode"]))
    run = kvgate("check", path, "--property=needles", "-n1", "--device=cpu", cwd=tmp_path)
    assert (run.returncode, (tmp_path / ".kvgate/traces.jsonl").exists()) == (0, False)

    saved(tmp_path, solution("import absent"))
    assert kvgate("check", path, "-n1", "--device=cpu", cwd=tmp_path).returncode == 2
    assert not (tmp_path / ".kvgate/traces.jsonl").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"definition": "other"}, "'other' is not beside"),
        ({"sources": [{"path": "../main.py", "content": ""}]}, "inside the solution"),
        ({"sources": []}, "is not SOURCE::FUNCTION"),
        ({"spec": {"language": "python"}}, "entry_point"),
    ],
)
def test_a_bad_solution_is_an_error_that_names_it(tmp_path, change, words):
    path = saved(tmp_path, solution(""))
    path.write_text(json.dumps(solution("") | change))
    with pytest.raises(CannotRun, match=words):
        load(str(path))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"op_type": "gemm"}, "gemm"),
        ({"axes": {}}, "must be a positive constant"),
        ({"inputs": {}}, "is missing"),
        ({"outputs": {}}, "must be output and lse"),
    ],
)
def test_so_is_a_bad_definition(tmp_path, change, words):
    (path := tmp_path / "bad.json").write_text(json.dumps(definition("gqa_decode") | change))
    with pytest.raises(CannotRun, match=words):
        load(str(path))
