"""Solutions of FlashInfer-Bench as targets, the traces written for them, and ones that cheat."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kvgate import Case
from kvgate.adapters.loading import load
from kvgate.core.errors import CannotRun
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.helpers import codes
from tests.ports.in_process import kvgate_here
from tests.ports.solutions import (
    ATTEND,
    CHEATS,
    FILLS_ITS_OUTPUTS,
    SOUND,
    definition,
    saved,
    solution,
)

LAYER = Case(dtype="bfloat16", page_size=1, hazards=("shuffled_pages",), inputs="randn")
DECODE = LAYER.but(head_size=32, kv_heads=2, gqa_ratio=2, seqs=((1, 9), (1, 40)))
CASES = {
    "gqa_decode": DECODE,
    "gqa_prefill": DECODE.but(seqs=((3, 9), (1, 40))),
    "mla_decode": LAYER.but(
        latent=True, head_size=80, value_size=64, gqa_ratio=4, seqs=DECODE.seqs
    ),
}


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def pool(own_cache):
    """Its worker starts after the cache has been moved."""
    with Pool("cpu", workers=1) as workers:
        yield workers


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
def test_a_cheat_fails(pool, tmp_path, name):
    source, code = CHEATS[name]
    target = Target(str(saved(tmp_path, solution(source))))
    settings = Settings(properties=("new_values",), fail_fast=True, effort=Effort(findings=0))
    result = check(pool, target, settings)  # each target gets a process of its own
    assert code in [finding.failure.code for finding in result.findings]


def traces(folder):
    return list(map(json.loads, (folder / ".kvgate/traces.jsonl").read_text().splitlines()))


def test_a_failures_trace_holds_its_smallest_input(pool, tmp_path):
    source = "def run(q, k, v, *others): return decode(q, k, k, *others)"
    path = saved(tmp_path, solution(source))
    run = kvgate_here("check", path, "-x", "--property=needles", cwd=tmp_path, pool=pool)
    (trace,) = traces(tmp_path)
    assert (run.exit_code, trace["evaluation"]["status"]) == (1, "INCORRECT_NUMERICAL")
    assert (trace["definition"], trace["solution"]) == ("gqa_decode", "mine")
    inputs, axes = trace["workload"]["inputs"], trace["workload"]["axes"]
    assert inputs.keys() == definition("gqa_decode")["inputs"].keys()
    tensors = load_file(tmp_path / ".kvgate" / inputs["q"]["path"])
    assert (tensors["q"].shape, tensors["q"].dtype) == ((axes["tokens"], 4, 32), torch.bfloat16)

    # A worker keeps the target that it has loaded, so each solution gets a path of its own.
    path = saved(tmp_path / "sound", solution(SOUND["gqa_decode"]))
    run = kvgate_here("check", path, "--property=needles", cwd=tmp_path, pool=pool)
    assert (run.exit_code, (tmp_path / ".kvgate/traces.jsonl").exists()) == (0, False)

    (tmp_path / ".kvgate/traces.jsonl").touch()
    path = saved(tmp_path / "broken", solution("import absent"))
    assert kvgate_here("check", path, cwd=tmp_path, pool=pool).exit_code == 2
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


def load_beside(folder, fields):
    """Loads a solution that is sound by the oracle, with this definition beside it."""
    name = fields["name"]
    (folder / f"{name}.json").write_text(json.dumps(fields))
    (folder / "mine.json").write_text(json.dumps(solution(SOUND[name], name)))
    return load(str(folder / "mine.json"))


MASKING = "scores = scores.masked_fill(future, -math.inf)"


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("gqa_decode", MASKING, "scores[..., :-128] = -math.inf", "several hundred keys"),
        ("gqa_decode", MASKING, "scores[..., :-32768] = -math.inf", "which a window would"),
        ("gqa_decode", MASKING, "scores[..., : -64 * 1024] = -math.inf", "may be a window"),
        ("gqa_decode", MASKING, "scores = 50 * (scores / 50).tanh()", "wrong-"),
        ("gqa_decode", MASKING, "scores = scores.clamp(max=60)", "which a softcap would"),
        ("gqa_decode", " / math.log(2)", "", "wrong-lse"),
        ("gqa_decode", "* scale", "* 32**-0.5", "another sm_scale"),
        ("gqa_prefill", MASKING, "pass", "on short sequences"),
        ("gqa_decode", MASKING, "1 / 0", r"ZeroDivisionError.*\(main.py:\d+\)"),
        ("gqa_decode", "import math", "import absent", "cannot load the reference"),
    ],
)
def test_a_reference_that_is_not_the_oracle_is_refused(tmp_path, name, old, new, words):
    assert old in ATTEND
    fields = definition(name) | {"reference": ATTEND.replace(old, new) + SOUND[name]}
    with pytest.raises(CannotRun, match=words):
        load_beside(tmp_path, fields)


HEAD_MAJOR = ["num_pages", "num_kv_heads", "page_size", "head_dim"]


@pytest.mark.parametrize(
    ("part", "name", "value", "words"),
    [
        ("inputs", "k_cache", {"shape": HEAD_MAJOR, "dtype": "bfloat16"}, "k_cache has the shape"),
        ("inputs", "kv_indptr", {"shape": ["len_indptr"], "dtype": "int64"}, "kv_indptr is int64"),
        ("inputs", "sm_scale", {"shape": ["tokens"], "dtype": "float32"}, "sm_scale has the shape"),
        ("outputs", "lse", {"shape": ["tokens"], "dtype": "float32"}, "lse has the shape"),
        ("axes", "tokens", {"type": "const", "value": 3}, "tokens=3"),
        ("axes", "window", {"type": "const", "value": 128}, "has the axis window"),
    ],
)
def test_a_definition_of_other_tensors_is_refused(tmp_path, part, name, value, words):
    fields = definition("gqa_decode")
    fields[part][name] = value
    with pytest.raises(CannotRun, match=words):
        load_beside(tmp_path, fields)


def test_a_definitions_constraints_hold_of_every_input(tmp_path):
    constraints = ["num_kv_indices == kv_indptr[-1].item()", "tokens <= 4"]
    backend = load_beside(tmp_path, definition("gqa_decode") | {"constraints": constraints})
    assert codes(backend, DECODE) == []
    with pytest.raises(CannotRun, match="'tokens <= 4' rules out"):
        codes(backend, DECODE.but(seqs=[(1, 9)] * 5))
    with pytest.raises(CannotRun, match="raised NameError"):
        load_beside(tmp_path, definition("gqa_decode") | {"constraints": ["window == 128"]})
