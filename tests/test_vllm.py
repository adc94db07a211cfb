"""vLLM 0.35.0, as `make .venv/peers/vllm` fetches it, or from the folder in KVGATE_VLLM."""

import os
from pathlib import Path

import pytest

from kvgate.properties.spec import casefile
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.engines.copies import edited_copy
from tests.helpers import ROOT, needs_triton

SOURCE = Path(os.environ.get("KVGATE_VLLM", ROOT / ".venv/peers"))
UNIFIED = Path("vllm/v1/attention/ops/triton_unified_attention.py")
SAMPLE = ROOT / "tests/samples/case-v1.json"
RACE = ROOT / "docs/findings/vllm-triton-window-race.json"

pytestmark = [needs_triton, pytest.mark.skipif(not (SOURCE / UNIFIED).exists(), reason="no vLLM")]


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
    edit = "(dist > -SLIDING_WINDOW)", "(dist > -SLIDING_WINDOW - BLOCK_M)"
    fixed = Target("vllm-triton", edited_copy(SOURCE, tmp_path, UNIFIED, *edit))
    assert replay(own_pool, fixed, cases).passed
