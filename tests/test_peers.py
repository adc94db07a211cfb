"""Other projects' kernels, as `make peers` fetches them, or from the folders in KVGATE_PEERS."""

import json
import os
import re
from pathlib import Path

import pytest

from kvgate import Case
from kvgate.adapters import registry
from kvgate.properties.spec import casefile
from kvgate.reference.formats import NAMED
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.engines.copies import edited_copy
from tests.helpers import ROOT, needs_triton, python

FOLDERS = [
    *os.environ.get("KVGATE_PEERS", "").split(os.pathsep),
    os.environ.get("KVGATE_VLLM"),
    ROOT / ".venv/peers",
]

FINDINGS = ROOT / "docs/findings"
HEADS = {"kv_heads": 2, "gqa_ratio": 3, "inputs": "keyed_census", "padding": 1}
DECODE = Case(**HEADS, seqs=((1, 70), (1, 9)), hazards=("shuffled_pages", "interleaved_kv"))
MIXED = DECODE.but(seqs=((5, 37), (1, 20), (3, 3)))
FP8 = {"kv_dtype": "float8_e4m3fn", "k_scale": 0.037, "v_scale": 0.3}
DENSE = {"property": "accuracy", "inputs": "randn"}
LATENT = Case(dtype="bfloat16", latent=True, head_size=576, value_size=512, seqs=((2, 40),))
WRITE = LATENT.but(property="write", inputs="randn", head_size=512, value_size=None)
RANKS = Case(property="merge_ranks", inputs="randn", merged_ranks=4, base_2=True, seqs=((2, 3),))
PASSING = {
    "vllm-sparse-mla": [LATENT.but(topk=16, sinks=True, hazards=("index_gaps",))],
    "vllm-qsa": [Case(**HEADS, dtype="bfloat16", topk=16, seqs=((2, 40),))],
    "vllm-minimax": [Case(**HEADS, page_size=128, topk=2, topk_block=128, seqs=((2, 300),))],
    "vllm-packed": [WRITE.but(row_format=NAMED[name]) for name in ("fp8_dsv4", "mxfp4_mla")],
    "vllm-indexer": [
        WRITE.but(
            property="indexer_logits",
            head_size=128,
            gqa_ratio=16,
            page_size=64,
            row_format=NAMED["fp8_indexer"],
        )
    ],
    "vllm-compress": [
        Case(
            property="compress",
            inputs="randn",
            dtype="float32",
            head_size=1024,
            compress_overlap=True,
            seqs=((2, 8),),
        )
    ],
    "vllm-ranks": [RANKS],
    "sglang-ranks": [RANKS],
    "sglang-sparse-mla": [LATENT.but(topk=16, row_format=NAMED["fp8_ds_mla"])],
    "sglang-nvfp4": [
        Case(property="write", inputs="randn", row_format="nvfp4_sm100", seqs=((5, 9),))
    ],
    "vllm-triton": [DECODE, MIXED.but(**FP8, window=7)],
    "vllm-rocm": [DECODE.but(window=7), MIXED, MIXED.but(**FP8, **DENSE, seqs=((5, 37),))],
    "vllm-encoder": [
        Case(**HEADS, attn_type="encoder", causal=False, seqs=((9, 9), (2, 2)), window=3)
    ],
    "vllm-merge": [Case(property="merge_states", inputs="randn", gqa_ratio=3, seqs=((2, 9),))],
    "vllm-mla": [Case(latent=True, head_size=576, value_size=512, seqs=((1, 40),), window=7)],
    "aiter": [DECODE.but(**FP8), MIXED.but(**DENSE, window=7, softcap=30.0, sinks=True)],
    "sglang": [DECODE, MIXED.but(**DENSE, window=7, softcap=30.0, sinks=True)],
    "conch": [DECODE.but(dtype="float32", **FP8), MIXED.but(dtype="float32", causal=False)],
    "flex": [DECODE, MIXED.but(**DENSE, window=7, softcap=30.0, alibi=True)],
    "openvino": [x.but(dtype="float32", page_size=32, hazards=()) for x in (DECODE, MIXED)],
    "transformers-eager": [DECODE.but(sinks=True), MIXED.but(**DENSE, window=7)],
    "transformers-sdpa": [DECODE, MIXED.but(**DENSE, window=7)],
    # Two blocks of heads, so that one program goes on where another stopped.
    "pallas": [Case(**DENSE, dtype="float32", kv_heads=8, head_size=128, seqs=((1, 8),))],
}
# Findings that only one release of AITER has, and a file that only that release has.
ONLY_WITH = {
    "aiter-idle-sequence.json": "aiter/ops/triton/attention/unified_attention.py",
    "aiter-page-size.json": "aiter/ops/triton/unified_attention.py",
}
# Where a function that the adapter calls is defined, its name, and the versions it knows.
CALLED = {
    "vllm-merge": ("v1/attention/ops/triton_merge_attn_states.py", "merge_attn_states", "vLLM 0"),
    "aiter": ("ops/triton/**/unified_attention.py", "unified_attention", "AITER 0"),
    "sglang": ("kernels/ops/attention/decode_attention.py", "decode_attention_fwd", "SGLang 1"),
    "conch": ("ops/attention/paged_attention.py", "paged_attention", "conch 1"),
}


def target(name, **options):
    if (extra := registry.names()[name].extra) in ("jax", "openvino"):
        pytest.importorskip(extra)
    if (package := registry.names()[name].package) is None:
        return Target(name, **options)
    for folder in filter(None, FOLDERS):
        if (Path(folder) / package).is_dir():
            return Target(name, str(folder), **options)
    pytest.skip(f"no {package}")


def target_of(path):
    """The target that a finding's file is named for."""
    if engine := re.match(
        r"(vllm)-([A-Z_]+)-|(sglang)-(triton|torch_native|flex_attention|aiter)-", path.name
    ):
        return "/".join(filter(None, engine.groups()))
    return max((name for name in registry.names() if path.name.startswith(f"{name}-")), key=len)


def edited(name, folder, replacement):
    """Return the target with the start of one function's definition replaced."""
    (pattern, function, _), source = CALLED[name], Path(target(name).source)
    files, start = source.glob(f"{registry.names()[name].package}/{pattern}"), f"def {function}("
    (path,) = (each.relative_to(source) for each in files if start in each.read_text())
    return Target(name, edited_copy(source, folder, path, start, replacement))


@pytest.fixture(scope="module")
def own_pool():
    with Pool("cpu", workers=1) as pool:
        yield pool


@needs_triton
@pytest.mark.parametrize("name", PASSING)
def test_ordinary_cases_pass_and_each_finding_still_fails(own_pool, name):
    strict = target(name, strict=True)

    def verdict(case):  # `replay` would diagnose each failure too, which takes far longer
        return own_pool.map(lambda worker, case: worker.run(strict, case)[0], [case])[0]

    for case in PASSING[name]:
        assert verdict(case).status == "passed", verdict(case)
    for path in (path for path in sorted(FINDINGS.glob("*.json")) if target_of(path) == name):
        if path.name not in ONLY_WITH or Path(strict.source, ONLY_WITH[path.name]).exists():
            code = json.loads(path.read_text())["note"].partition(":")[0]
            assert code in [f.code for f in verdict(casefile.load(path)).failures], path.name


def test_every_finding_is_on_its_page_and_names_a_target():
    pages = [ROOT / "docs/findings.md", *FINDINGS.glob("*.md")]
    links = re.compile(r"\]\(((?:findings/)?[\w.-]+\.(?:json|py))\)")
    linked = {page.parent / link for page in pages for link in links.findall(page.read_text())}
    assert linked == {*FINDINGS.glob("*.json"), *FINDINGS.glob("*.py")}
    for path in FINDINGS.glob("*.json"):
        name, page, link = target_of(path), "findings/kernels.md", path.name
        if "/" in name:
            page, link = "findings.md", f"findings/{path.name}"
        elif registry.names()[name].extra:
            page = "findings/ports.md"
        assert f"({link})" in (ROOT / "docs" / page).read_text()
    engines = (ROOT / "docs/findings.md").read_text()
    for path in (*FINDINGS.glob("vllm_*.py"), *FINDINGS.glob("sglang_*.py")):
        assert f"(findings/{path.name})" in engines
    for name in re.findall(r"\(findings/(.+?)\)", engines):
        assert (FINDINGS / name).exists()


def test_the_counts_at_the_top_of_the_page_are_those_of_its_sections():
    top, *sections = (ROOT / "docs/findings.md").read_text().split("\n## ")
    no_flag, flag = (part.split("\n### ")[1:] for part in sections if part.startswith("Reached by"))
    bugs = no_flag + flag
    reported = sum("already reported in" in bug.lower() for bug in bugs)
    for claim in (
        f"has found {len(bugs)} bugs",
        f"{len(no_flag)} need no server flag, and {len(flag)} need one",
        f"already reported {reported} of the {len(bugs)}",
        f"the other {len(bugs) - reported}",
    ):
        assert claim in " ".join(top.split())


@needs_triton
@pytest.mark.parametrize("name", CALLED)
def test_a_moved_name_is_not_a_kernel_failure(own_pool, tmp_path, name):
    _, function, versions = CALLED[name]
    moved = edited(name, tmp_path, "def moved(")
    result = replay(own_pool, moved, {Path("case"): PASSING[name][0]})
    assert re.search(f"cannot load {function} from .*written for {versions}", result.error)


@needs_triton
def test_nor_is_a_changed_signature(own_pool, tmp_path):
    changed = edited("vllm-merge", tmp_path, "def merge_attn_states(scratch,")
    result = replay(own_pool, changed, {Path("case"): PASSING["vllm-merge"][0]})
    assert re.search(r"merge_attn_states has changed.*'scratch'.*vLLM 0", result.error)


def test_a_package_adds_a_target_through_an_entry_point(tmp_path):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kvgate.targets]\nmine = mine:Mine\nflex = mine:Mine\n")
    (tmp_path / "mine.py").write_text("import kvgate\nclass Mine(kvgate.Backend): pass\n")
    script = (
        "from kvgate.adapters import loading, registry\n"
        "print(type(loading.load('mine')).__name__, registry.names()['flex'].spec)"
    )
    run = python("-c", script, cwd=tmp_path)
    assert run.stdout.split() == ["Mine", "kvgate.adapters.flex:Flex"], run.stderr
