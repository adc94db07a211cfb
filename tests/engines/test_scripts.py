"""The findings' stand-alone scripts, each in an engine that is started as the gate starts it."""

import pytest
import torch

from tests import helpers
from tests.helpers import ROOT, needs_triton

PEERS = ROOT / ".venv/peers"
SCRIPTS = [
    path.name
    for engine in ("sglang", "vllm")
    for path in sorted(ROOT.glob(f"docs/findings/{engine}_*.py"))
]
LAUNCH = """
import importlib, runpy, sys
import torch
from kvgate import interpreter
torch.cuda.init() if torch.cuda.is_available() else interpreter.enable()
engine, source, script = sys.argv[1:]
importlib.import_module(f"kvgate.engines.{engine}").start(source, script.rpartition("/")[2])
runpy.run_path(script)
"""


@pytest.mark.sweep
def test_the_script_for_transformers_shows_its_bug(tmp_path):
    done = helpers.python(ROOT / "docs/findings/transformers_softcap.py", cwd=tmp_path)
    assert (done.returncode, "generate_batch:" in done.stdout) == (1, True), done.stderr


@needs_triton
@pytest.mark.sweep
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_shows_its_bug(script, tmp_path):
    engine, path = script.partition("_")[0], ROOT / "docs/findings" / script
    if not (PEERS / engine).is_dir():
        pytest.skip(f"no {engine}")
    if "Hopper" in path.read_text() and not torch.cuda.is_available():
        pytest.skip("no GPU")
    done = helpers.python("-c", LAUNCH, engine, PEERS, path, cwd=tmp_path)
    print(done.stdout, done.stderr[-400:])
    assert done.returncode == 1
    assert "kvgate" not in path.read_text()
    if "Traceback" in done.stderr:
        assert "raises" in path.read_text().partition("\n")[0]
        assert str(PEERS / engine) in done.stderr
