"""The findings' stand-alone scripts, each in an engine that is started as the gate starts it."""

import importlib
import io
import multiprocessing
import runpy
import subprocess
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout

import pytest
import torch

from kvgate import interpreter
from tests import helpers
from tests.helpers import ROOT, needs_triton

PEERS = ROOT / ".venv/peers"
FINDINGS = ROOT / "docs/findings"

# What each script prints or raises while its bug is there. Starting an engine takes far longer than
# a script does, so the scripts that need the same engine and the same GPU share a process.
SGLANG = {
    "sglang_bidirectional_window.py": "the first token gets 1.0;",
    "sglang_chunk_ignored.py": "the second chunk gets 1.0;",
    "sglang_chunk_pool.py": "are all 1 gets 7.0;",
    "sglang_decode_window.py": "0.0 when decoded, 1.0 when prefilled",
    "sglang_flex_window.py": "the last token gets 1.0;",
    "sglang_fp8_rounding.py": "2 of the 128",
    "sglang_idle_scales.py": "are all 1 gets 0.03125;",
    "sglang_native_bidirectional.py": "gets 0.0;",
    "sglang_native_encoder_window.py": "the first token gets 1.0;",
    "sglang_native_scales.py": "gets 0.0\n",
    "sglang_native_softcap.py": "the first key weighs 0.000",
    "sglang_native_window_pool.py": "are all 1 gets 7.0;",
    "sglang_shared_fp8.py": "Unsupported rhs dtype fp8e4nv",
}
VLLM_ON_NVIDIA = {
    "vllm_e5m2_assertion.py": "assert self.kv_cache_dtype in",
    "vllm_mla_short_drafts.py": "is given one of 6",
    "vllm_token_scale_underflow.py": "are all 0.25 gives 0.18",
}
VLLM_ON_AMD = {
    "vllm_rocm_e5m2.py": "whose value is 3.0 gives",
    "vllm_rocm_softcap.py": "the first key weighs 0.120",
}
VLLM_ON_HOPPER = {
    "vllm_flash_alibi.py": "FA2 does not support scheduler_metadata",
    "vllm_flash_fp16_fp8.py": "output must have dtype BF16",
    "vllm_flash_future_tokens.py": "queries before token 3000 read it",
}


def stand_alone(name, folder):
    """Make one file that needs only the engine, with the command that docs/findings.md gives."""
    parts = ["setup_sglang.py", name] if name in SGLANG else [name]
    text = subprocess.check_output(["grep", "-hv", "^from setup_sglang", *parts], cwd=FINDINGS)
    assert b"kvgate" not in text
    (folder / name).write_bytes(text)
    return folder / name


def start(engine, script):
    """Start the engine. On a CPU, a script with "rocm" in its name gets a posed AMD GPU."""
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.init()
    else:
        interpreter.enable()
    importlib.import_module(f"kvgate.engines.{engine}").start(str(PEERS), script)


def run(path):
    """Return a script's exit code, what it printed, and its traceback if it raised."""
    code, trace = 0, ""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(str(path))
        except SystemExit as stop:
            code = stop.code
        except Exception:
            code, trace = 1, traceback.format_exc()
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    return code, printed.getvalue(), trace


def assert_each_shows_its_bug(engine, scripts, folder):
    if not (PEERS / engine).is_dir():
        pytest.skip(f"no {engine}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(start, engine, next(iter(scripts))).result()
        for name, shown in scripts.items():
            code, printed, trace = process.submit(run, stand_alone(name, folder)).result()
            assert code == 1, f"{name}: {printed}"
            assert shown in printed + trace, name
            if trace:
                assert "raises" in (FINDINGS / name).read_text().partition("\n")[0], trace
                assert str(PEERS / engine) in trace


def test_every_script_is_run_here():
    listed = SGLANG | VLLM_ON_NVIDIA | VLLM_ON_AMD | VLLM_ON_HOPPER
    others = "transformers_softcap.py", "setup_sglang.py"
    assert {path.name for path in FINDINGS.glob("*.py")} == {*listed, *others}


@needs_triton
@pytest.mark.sweep
def test_the_scripts_for_sglang_show_their_bugs(tmp_path):
    assert_each_shows_its_bug("sglang", SGLANG, tmp_path)


@needs_triton
@pytest.mark.sweep
@pytest.mark.parametrize("scripts", [VLLM_ON_NVIDIA, VLLM_ON_AMD], ids=["nvidia", "amd"])
def test_the_scripts_for_vllm_show_their_bugs(scripts, tmp_path):
    assert_each_shows_its_bug("vllm", scripts, tmp_path)


@pytest.mark.sweep
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_scripts_for_flash_attention_show_their_bugs(tmp_path):
    assert_each_shows_its_bug("vllm", VLLM_ON_HOPPER, tmp_path)


@pytest.mark.sweep
def test_the_script_for_transformers_shows_its_bug(tmp_path):
    done = helpers.python(FINDINGS / "transformers_softcap.py", cwd=tmp_path)
    assert (done.returncode, "generate_batch:" in done.stdout) == (1, True), done.stderr
