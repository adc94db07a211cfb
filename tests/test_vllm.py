"""vLLM 0.35.0, as `make .venv/peers/vllm` fetches it, or from the folder in KVGATE_VLLM."""

import os
import re
import shutil
from pathlib import Path

import pytest

from kvgate.properties.spec import casefile
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.helpers import ROOT, needs_triton

SOURCE = Path(os.environ.get("KVGATE_VLLM", ROOT / ".venv/peers"))
UNIFIED = "vllm/v1/attention/ops/triton_unified_attention.py"
SAMPLE = ROOT / "tests/samples/case-v1.json"
RACE = ROOT / "docs/findings/vllm-triton-window-race.json"

pytestmark = [needs_triton, pytest.mark.skipif(not (SOURCE / UNIFIED).exists(), reason="no vLLM")]


def edited(folder, old, new):
    shutil.copytree((SOURCE / UNIFIED).parent, (folder / UNIFIED).parent)
    shutil.copy(SOURCE / "vllm/v1/kv_cache_interface.py", folder / "vllm/v1")
    text = (folder / UNIFIED).read_text()
    assert old in text
    (folder / UNIFIED).write_text(text.replace(old, new))
    return Target("vllm-triton", str(folder))


@pytest.fixture(scope="module")
def own_pool():
    with Pool("cpu", workers=1) as pool:
        yield pool


@pytest.mark.sweep
def test_the_window_bug_is_the_first_thing_found(own_pool):
    result = check(
        own_pool,
        Target("vllm-triton", str(SOURCE)),
        Settings(properties=["visibility"], fail_fast=True),
    )
    assert result.findings
    for finding in result.findings:
        assert finding.case.features in ({"window", "non_causal"}, {"window", "prefix_ranges"})
        assert finding.case.keys <= 4


def test_its_cases_pass_once_the_mask_on_v_reaches_the_tiles_last_query(own_pool, tmp_path):
    cases = {path: casefile.load(path) for path in (SAMPLE, RACE)}
    findings = replay(own_pool, Target("vllm-triton", str(SOURCE)), cases).findings
    assert {finding.failure.code for finding in findings} == {"wrong-output", "race"}
    fixed = edited(tmp_path, "(dist > -SLIDING_WINDOW)", "(dist > -SLIDING_WINDOW - BLOCK_M)")
    assert replay(own_pool, fixed, cases).passed


def test_a_moved_name_is_not_a_kernel_failure(own_pool, tmp_path):
    target = edited(tmp_path, "def unified_attention(", "def renamed(")
    error = check(own_pool, target, Settings()).error
    assert re.search(r"cannot load unified_attention.*vLLM 0\.34 and 0\.35", error)
