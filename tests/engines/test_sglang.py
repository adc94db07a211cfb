"""SGLang's own backend classes, driven by the gate."""

import json
from functools import cache

import pytest

from kvgate import Case
from kvgate.adapters import loading
from kvgate.core.errors import CannotRun
from kvgate.properties.spec import casefile
from tests import helpers
from tests.helpers import ROOT, needs_triton

PEERS = ROOT / ".venv/peers"
FAULTS = ROOT / "tests/engines/sglang_faults.py"
FINDINGS = ROOT / "docs/findings"

pytestmark = [
    needs_triton,
    pytest.mark.skipif(not (PEERS / "sglang").is_dir(), reason="SGLang is not unpacked"),
]

DECODE = Case(seqs=[(1, 40), (1, 7)], gqa_ratio=2, hazards=["shuffled_pages"])
EXTEND = DECODE.but(seqs=[(5, 40), (0, 3), (3, 3), (1, 9)])
DENSE = {"property": "accuracy", "inputs": "randn"}
FP8 = EXTEND.but(**DENSE, kv_dtype="float8_e4m3fn", k_scale=0.125, v_scale=0.5)
CROSS = Case(attn_type="encoder_decoder", seqs=[(5, 19), (1, 3)])
STEPS = Case(property="life_cycle", script=["admit 0 20", "step 0:1", "step 0:1"])

# Each fault, the sound class that it is derived from, a case that shows it, and the failure.
PLANTED = {
    "RowsInBatchOrder": ("Sound", DECODE, "wrong-output"),
    "MetadataOfTheFirstStep": ("Sound", STEPS, "wrong-output"),
    "WindowWritesUntranslated": ("Sound", EXTEND.but(window=7), "wrong-write"),
    "WriteWithoutScales": ("Sound", FP8, "wrong-write"),
    "ScalesKeysInPlace": ("Sound", FP8, "imprecise-output"),
    "AttendsBeforeItWrites": ("Sound", FP8, "wrong-output"),
    "NewMetadataForEachReplay": ("Sound", DECODE.but(padding=2), "wrong-output"),
    "DropsSinks": ("Sound", EXTEND.but(**DENSE, sinks=True), "wrong-output"),
    "NoEncoderWrite": ("sglang/torch_native", CROSS, "wrong-write"),
}
ORDINARY = [
    DECODE,
    DECODE.but(hazards=["huge_pool"]),
    DECODE.but(padding=3, hazards=["nan_padding", "nan_foreign"]),
    EXTEND.but(padding=3, hazards=["nan_padding", "nan_foreign"]),
    EXTEND.but(window=7, variant="--disable-hybrid-swa-memory"),
    EXTEND.but(shares_cache=True),
    EXTEND.but(head_size=192, value_size=128),
    EXTEND.but(property="write", hazards=["skipped_slots"]),
    Case(attn_type="encoder_only", seqs=[(5, 5), (1, 1)]),
]
MLA = Case(latent=True, head_size=576, value_size=512, gqa_ratio=2)
OF_OTHER_KINDS = {
    "sglang/dsa": MLA.but(topk=128),
    "sglang/qsa": Case(gqa_ratio=2, topk=19),
    "sglang/aiter": Case(gqa_ratio=2),
    "OnlyForMla": MLA,
}


@cache
def loaded(name):
    return loading.load(name if name.startswith("sglang") else f"{FAULTS}:{name}", str(PEERS))


def run(name, case):
    return helpers.verdict(loaded(name), case)


def verdict(process, name, case):
    return process.submit(run, name, case).result()


def codes(process, name, case):
    return [failure.code for failure in verdict(process, name, case).failures]


@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_in_the_glue_is_caught(process, fault):
    sound, case, code = PLANTED[fault]
    assert verdict(process, sound, case).status == "passed"
    assert code in codes(process, fault, case)


@pytest.mark.parametrize("name", ["sglang/triton", "sglang/torch_native"])
def test_ordinary_cases_pass(process, name):
    for case in ORDINARY:
        assert verdict(process, name, case).status == "passed", case


@pytest.mark.parametrize("name", OF_OTHER_KINDS)
def test_a_backend_gets_the_kind_of_layer_that_it_serves(process, name):
    layer = OF_OTHER_KINDS[name].but(dtype="bfloat16", page_size=64, hazards=["shuffled_pages"])
    for seqs, padding in (([(1, 200), (1, 7)], 0), ([(1, 200)], 1), ([(2, 142), (1, 9)], 0)):
        assert verdict(process, name, layer.but(seqs=seqs, padding=padding)).status == "passed"


def test_qsa_runs_its_kernels_and_not_its_reference(process):
    case = OF_OTHER_KINDS["sglang/qsa"].but(dtype="bfloat16", page_size=64, seqs=[(2, 42)])
    assert verdict(process, "QsaWithoutItsReference", case).status == "passed"


def test_only_what_sglang_accepts_is_declared(process):
    later = CROSS.but(cached=True)
    assert verdict(process, "sglang/torch_native", later).status == "passed"
    assert verdict(process, "sglang/triton", later).status == "refused"
    assert verdict(process, "Sound", later).status == "refused"
    assert verdict(process, "sglang/torch_native", EXTEND.but(sinks=True)).status == "refused"


def test_a_windowed_decode_passes_once_it_is_given_one_more_key(process):
    case = DECODE.but(window=7)
    assert "wrong-output" in codes(process, "sglang/triton", case)
    assert verdict(process, "WiderDecodeWindow", case).status == "passed"


@pytest.mark.parametrize("name", ["triton", "torch_native", "flex_attention", "aiter"])
def test_each_finding_still_fails_and_is_on_its_page(process, name):
    paths = sorted(FINDINGS.glob(f"sglang-{name}-*.json"))
    assert paths
    for path in paths:
        code = json.loads(path.read_text())["note"].partition(":")[0]
        assert code in codes(process, f"sglang/{name}", casefile.load(path)), path.name
        assert f"(findings/{path.name})" in (FINDINGS.parent / "findings.md").read_text()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tritn", "did you mean 'triton'"),
        ("dsv4", "for a plain decoder layer, AssertionError: DSV4"),
        ("trtllm_mla", "can only be used with MLA models.*; for an MLA layer, "),
    ],
)
def test_a_backend_that_cannot_run_is_refused_with_the_cause(process, name, cause):
    with pytest.raises(CannotRun, match=cause):
        verdict(process, f"sglang/{name}", DECODE)


def test_the_kernel_level_target_calls_as_the_server_does(process):
    assert "wrong-output" in codes(process, "sglang", DECODE.but(window=7))
    for case in (FP8, FP8.but(seqs=DECODE.seqs), EXTEND.but(tree=True)):
        assert verdict(process, "sglang", case).status == "passed", case


@pytest.mark.sweep
def test_the_command_fails_a_faulty_subclass_and_lists_the_stand_ins(tmp_path):
    target = f"{FAULTS}:RowsInBatchOrder"
    case = tmp_path / "case.json"
    case.write_text(casefile.dumps(DECODE))
    done = helpers.kvgate(
        "replay", target, case, "--source", PEERS, "--device", "cpu", cwd=tmp_path
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert "the GPU of SGLang, posed as sm90" in helpers.result_in(tmp_path)["stand_ins"]
