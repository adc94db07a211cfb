"""vLLM's own backend classes, driven by the gate."""

import json
import sys
from functools import cache

import pytest

from kvgate import Case
from kvgate.adapters import loading
from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.engines.vllm import variants
from kvgate.engines.vllm.startup import Vllm
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.search.suite import PROFILES, suite
from kvgate.properties.spec import casefile
from tests import helpers
from tests.helpers import ROOT, needs_triton

PEERS = ROOT / ".venv/peers"
FAULTS = ROOT / "tests/engines/vllm_faults.py"
SPARSE_FAULTS = ROOT / "tests/engines/sparse_faults.py"
FINDINGS = ROOT / "docs/findings"

pytestmark = [
    needs_triton,
    pytest.mark.skipif(not (PEERS / "vllm").is_dir(), reason="vLLM is not unpacked"),
]

DECODE = Case(seqs=[(1, 40), (1, 7)], gqa_ratio=2, hazards=["shuffled_pages"])
MIXED = DECODE.but(seqs=[(5, 40), (0, 3), (3, 3), (1, 9)])
DENSE = {"property": "accuracy", "inputs": "randn"}
FP8 = MIXED.but(**DENSE, kv_dtype="float8_e4m3fn", k_scale=0.125, v_scale=0.5)
ENCODER = Case(attn_type="encoder_only", seqs=[(5, 5), (1, 1)])
STEPS = Case(property="life_cycle", script=["admit 0 15", "step 0:1", "step 0:1"])
MLA = Case(latent=True, head_size=576, value_size=512, seqs=[(1, 40), (1, 3)], gqa_ratio=4)
IN_A_GRAPH = DECODE.but(padding=2)
SPECULATIVE = MIXED.but(seqs=[(9, 40), (1, 9), (3, 20), (2, 2)], variant=variants.SPECULATION)
PADDED_PAGES = MIXED.but(variant=variants.PADDED_PAGES)
MLA_PREFILL = MLA.but(seqs=MIXED.seqs)
DEEPSEEK = MLA_PREFILL.but(**DENSE, head_size=192, value_size=128)
SPARSE_MLA = MLA.but(dtype="bfloat16", seqs=[(2, 200), (1, 9)], topk=128, hazards=DECODE.hazards)
BLOCK_SPARSE = DECODE.but(
    seqs=[(5, 400), (1, 300)], head_size=128, page_size=128, kv_heads=2, topk=2, topk_block=128
)
IN_MLA = {
    "PrefillIgnoresItsContext": (MLA_PREFILL, "wrong-output"),
    "SwapsTwoQuartersOfTheLatent": (DEEPSEEK, "wrong-output"),
    "WritesZeroInTheLastChannel": (DEEPSEEK, "stray-write"),
    "ListsReadTheFirstRequest": (SPARSE_MLA, "wrong-output"),
}

PLANTED = {
    "NoEncoderGuard": ENCODER,
    "DropsSoftcap": MIXED.but(**DENSE, softcap=1.0),
    "WindowOneWider": MIXED.but(window=7),
    "WritesValuesWithKeyScale": FP8,
    "KnowsOneSpellingOfFp8": FP8.but(variant="--kv-cache-dtype spelled out"),
    "AlwaysCausal": MIXED.but(causal=False),
    "TableOfTheFirstStep": STEPS,
}
# Each fault that only a server's way of calling shows: a case that hides it, and one that shows it.
SHOWN_BY_A_SERVER = {
    "CopiesTheLengths": (DECODE, IN_A_GRAPH),
    "NeedsAQueryInEveryRequest": (MIXED.but(padding=2), IN_A_GRAPH),
    "TakesTheLongestLengthAsExact": (DECODE, IN_A_GRAPH),
    "TakesTheUpperBoundAsExact": (SPECULATIVE.but(variant=None), SPECULATIVE),
    "TakesPagesForBlocks": (MIXED, MIXED.but(page_size=48)),
    "TakesPagesToBeDense": (MIXED, PADDED_PAGES),
}
ORDINARY = {
    "TRITON_ATTN": [
        DECODE.but(hazards=["huge_pool"]),
        MIXED.but(padding=3, hazards=["nan_padding", "nan_foreign", "short_slot_mapping"]),
        MIXED.but(page_size=544, variant="VLLM_KV_CACHE_LAYOUT=BLHNC"),
        MIXED.but(**DENSE, kv_dtype="int8", scaling="token_head", dtype="bfloat16"),
        MIXED.but(shares_cache=True),
        MIXED.but(prefix_ranges=True),
        Case(attn_type="encoder_decoder", seqs=[(5, 19), (1, 3)]),
        Case(
            attn_type="encoder_decoder",
            seqs=[(5, 19), (1, 3)],
            kv_dtype="int8",
            scaling="token_head",
            dtype="bfloat16",
            padding=2,
        ),
        IN_A_GRAPH,
        SPECULATIVE,
        SPECULATIVE.but(seqs=[(4, 20), (4, 9)], padding=4),
        PADDED_PAGES,
    ],
    "TRITON_ATTN_DIFFKV": [MIXED, IN_A_GRAPH.but(head_size=192, value_size=128)],
    "FLEX_ATTENTION": [MIXED.but(window=7), ENCODER, IN_A_GRAPH],
    "TRITON_MLA": [
        MLA,
        MLA.but(padding=1, variant=variants.SPECULATION),
        MLA.but(padding=1),
        MLA_PREFILL,
        DEEPSEEK,
        DEEPSEEK.but(kv_dtype="float8_e4m3fn", k_scale=0.125),
    ],
    "XPU_MLA_SPARSE": [SPARSE_MLA, SPARSE_MLA.but(head_size=192, value_size=128)],
    "MINIMAX_M3_SPARSE": [BLOCK_SPARSE, BLOCK_SPARSE.but(seqs=[(1, 400), (1, 7)], padding=2)],
    "WritesInForward": [MIXED.but(padding=2), FP8],
    "NeedsDecodesFirst": [MIXED],
    "BlocksOf16": [IN_A_GRAPH.but(page_size=32), PADDED_PAGES.but(page_size=48)],
}
TWO_KV_HEADS = MIXED.but(kv_heads=2)  # their cache has the shape of one with a K and a V half
ON_AMD = {
    "ROCM_ATTN": (
        "gfx942",
        [MIXED, TWO_KV_HEADS, IN_A_GRAPH, FP8.but(kv_dtype="float8_e4m3fnuz")],
    ),
    "ROCM_SEGMENTED_ATTN": ("gfx1100", [MIXED, TWO_KV_HEADS, IN_A_GRAPH, PADDED_PAGES]),
}


@cache
def loaded(name):
    if name.startswith("vllm-"):
        return loading.load(name, str(PEERS))
    faults = SPARSE_FAULTS if name in IN_MLA else FAULTS
    return loading.load(f"vllm/{name}" if name.isupper() else f"{faults}:{name}", str(PEERS))


@cache
def run(name, case):
    return helpers.verdict(loaded(name), case)


def verdict(process, name, case):
    return process.submit(run, name, case).result()


def codes(process, name, case):
    return [failure.code for failure in verdict(process, name, case).failures]


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_cases_pass(process, name):
    for case in ORDINARY[name]:
        assert verdict(process, name, case).status == "passed", case


def test_only_what_vllm_accepts_is_declared(process):
    assert verdict(process, "TRITON_ATTN", DECODE.but(page_size=7)).status == "refused"
    assert verdict(process, "FLEX_ATTENTION", DECODE.but(softcap=30.0)).status == "refused"
    assert verdict(process, "TRITON_MLA", DECODE).status == "refused"
    assert verdict(process, "TRITON_MLA", MLA.but(window=7)).status == "passed"
    assert "Sliding-window" in verdict(process, "TRITON_MLA", MLA_PREFILL.but(window=7)).reason


@pytest.mark.parametrize("fault", IN_MLA)
def test_a_fault_in_an_mla_backend_is_caught(process, fault):
    case, code = IN_MLA[fault]
    assert code in codes(process, fault, case)


def notes_of(name):
    return loaded(name).notes


def test_a_feature_that_a_backend_refuses_is_noted_with_the_reason(process):
    notes = process.submit(notes_of, "HasNoWindows").result()
    assert any(note.startswith("not tested: window") for note in notes), notes


def assert_each_finding_still_fails(process, name):
    paths = sorted(FINDINGS.glob(f"vllm-{name}-*.json"))
    assert paths
    for path in paths:
        code = json.loads(path.read_text())["note"].partition(":")[0]
        assert code in codes(process, name, casefile.load(path)), path.name


@pytest.mark.parametrize(
    "name", ["TRITON_ATTN", "TRITON_ATTN_DIFFKV", "FLEX_ATTENTION", "TRITON_MLA", "XPU_MLA_SPARSE"]
)
def test_each_finding_still_fails(process, name):
    assert_each_finding_still_fails(process, name)


def stand_ins(name):
    return loaded(name).stand_ins


@pytest.mark.parametrize("name", ON_AMD)
def test_an_amd_backend_runs_as_its_gpu_and_its_findings_still_fail(own_process, name):
    gpu, cases = ON_AMD[name]
    for case in cases:
        assert verdict(own_process, name, case).status == "passed", case
    assert f"posed as {gpu}" in own_process.submit(stand_ins, name).result()[0]
    assert_each_finding_still_fails(own_process, name)


def notes_as(gpu, name):
    posing.ASKED.set(gpu)
    return notes_of(name)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "gpu", "case", "left_out"),
    [
        ("TRITON_MSA", "sm100", BLOCK_SPARSE.but(seqs=[(1, 600), (1, 7)], topk=4), "prefills"),
        ("ROCM_AITER_MLA_SPARSE", "gfx942", SPARSE_MLA.but(head_size=512, value_size=None), "576"),
    ],
)
def test_a_backend_runs_the_kernels_that_it_has_in_triton(own_process, name, gpu, case, left_out):
    notes = own_process.submit(notes_as, gpu, name).result()
    assert any(note.startswith("not tested") and left_out in note for note in notes), notes
    assert verdict(own_process, name, case).status == "passed"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("TRITON_ATN", "did you mean"),
        ("FLASH_ATTN", "the compiled operation _vllm_fa3_C::"),
        ("FLASH_ATTN_MLA_SPARSE", "the compiled operation _vllm_fa3_C::fwd"),
        ("TRITON_MSA", "it picks MiniMaxM3SparseBackend; --arch poses as another GPU"),
        ("CUSTOM", "only a placeholder"),
        ("FlashAttention", "the compiled operation _vllm_fa3_C::"),
        ("CallsABlankModule", "uses vllm._C.attend, from a module that is not installed"),
        ("CallsAGpuOperation", "needs a GPU"),
        ("BreaksItsPromiseOfWindows", r"supports_sliding_window\(\) is true.*vllm_faults.py"),
        ("RocmLike", "add --arch gfx942"),
    ],
)
def test_a_backend_that_cannot_run_is_refused_with_the_cause(process, name, cause):
    with pytest.raises(CannotRun, match=cause):
        verdict(process, name, DECODE)


@pytest.mark.parametrize(
    ("fault", "case"), [("AttendsBeforeItWrites", MIXED), ("MlaAttendsBeforeItWrites", MLA)]
)
def test_a_backend_that_attends_before_it_writes_fails(process, fault, case):
    assert codes(process, fault, case) == ["wrong-output"]


@pytest.mark.parametrize("fault", SHOWN_BY_A_SERVER)
def test_a_backend_is_called_as_a_server_calls_it(process, fault):
    hiding, showing = SHOWN_BY_A_SERVER[fault]
    assert verdict(process, fault, hiding).status == "passed"
    assert verdict(process, fault, showing).status == "failed"


def test_a_backend_takes_the_path_that_it_has_for_a_gpu(process):
    assert verdict(process, "WrongOnlyOnAGpu", DECODE).status == "failed"


def test_a_write_to_another_layers_cache_fails(process):
    assert codes(process, "WritesToAnotherLayer", DECODE) == ["stray-write"]


def test_a_page_is_not_split_in_a_layout_that_vllm_cannot_split(process):
    case = MIXED.but(page_size=32, variant="VLLM_KV_CACHE_LAYOUT=BLHNC")
    assert "cannot split a page" in verdict(process, "BlocksOf16", case).reason


@cache
def drawn_cases():
    """Returns the quick gate's own cases for TRITON_ATTN and its subclasses."""
    backend = loaded("Sound")
    tested, profile = BackendUnderTest(backend, backend.capabilities), PROFILES["quick", False]
    names = "accuracy", "visibility", "encoder", "life_cycle"
    suites = (suite(backend.capabilities, tested.refusal, name, profile, 0) for name in names)
    return [case for each in suites for case in each.cases]


def first_case_that_tells_apart(fault, planted):
    """Returns a drawn case that the faulty class fails and the sound one passes.

    Those that are most like the planted case are tried first, and of those the cheapest.
    """

    def kind(case):
        in_a_graph = case.padding > 0 and case.max_query_len == 1
        settings = case.attn_type, case.kv_dtype, case.variant, case.page_size > 16
        return {*enumerate([*settings, bool(case.script), in_a_graph]), *case.features}

    for case in sorted(drawn_cases(), key=lambda x: (len(kind(planted) - kind(x)), x.effort)):
        if run(fault, case).failures and run("Sound", case).status == "passed":
            return case


@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_in_the_glue_is_caught(process, fault):
    assert verdict(process, "Sound", PLANTED[fault]).status == "passed"
    assert verdict(process, fault, PLANTED[fault]).status == "failed"


@pytest.mark.parametrize("fault", [*PLANTED, *SHOWN_BY_A_SERVER])
def test_the_gate_draws_a_case_for_it(process, fault):
    planted = PLANTED[fault] if fault in PLANTED else SHOWN_BY_A_SERVER[fault][1]
    assert process.submit(first_case_that_tells_apart, fault, planted).result()


def test_a_process_shares_one_vllm_and_refuses_another(process, tmp_path):
    assert verdict(process, "TRITON_ATTN", DECODE).status == "passed"
    assert verdict(process, "vllm-triton", DECODE).status == "passed"
    (tmp_path / "vllm").mkdir()
    with pytest.raises(CannotRun, match="has already imported another vllm"):
        process.submit(loading.load, "vllm-triton", str(tmp_path)).result()


def test_a_release_that_is_too_old_is_refused_with_the_cause(tmp_path, monkeypatch):
    (package := tmp_path / "vllm").mkdir()
    (package / "__init__.py").touch()
    (package / "_version.py").write_text("__version__ = version = '0.10.1'")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    with pytest.raises(CannotRun, match=r"vLLM 0\.10\.1 has no registry of backends"):
        Vllm("vllm", "0.35").start(str(tmp_path))
