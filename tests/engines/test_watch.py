"""`kvgate watch`, on vLLM's real engine: sound, and with faults in a backend and above it."""

import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from kvgate.runner.result import load
from tests.helpers import ROOT, environment, eventually, kvgate, needs_triton, result_in

PEERS = ROOT / ".venv/peers"
needs_vllm = pytest.mark.skipif(not (PEERS / "vllm").is_dir(), reason="vLLM is not unpacked")
SERVER = sys.executable, "-m", "tests.engines.watched_server"


@pytest.fixture(autouse=True)
def only_named_plugins(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "")


@needs_triton
@needs_vllm
def test_a_sound_server_passes_in_every_layer_and_keeps_its_answers(tmp_path):
    scenes = "features", "chunks", "fp8", "drafts", "preemption"
    done = kvgate("watch", "--everything", "--", *SERVER, *scenes, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"scene {name}: passed" in done.stdout for name in scenes)
    assert all(
        x in done.stdout for x in ("a preemption", "a rejected draft", "a padded CUDA graph")
    )
    result = result_in(tmp_path)
    assert result["passed"] and not result["inconclusive"]
    assert {"window", "sinks", "alibi", "softcap", "chunked_local"} <= {
        *result["coverage"]["features"]
    }
    assert result["coverage"]["events"]["a prefix hit"]


@needs_triton
@needs_vllm
def test_each_fault_is_placed_in_its_layer_and_captured_for_its_owner_alone(tmp_path):
    scenes = "halved", "nan", "lost_write", "wrong_hit"
    done = kvgate("watch", "--everything", "--", *SERVER, *scenes, cwd=tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    found = {x.failure.code: x for x in load(tmp_path / ".kvgate/result.json").findings}
    places = {code: x.failure.location.partition(", request")[0] for code, x in found.items()}
    assert places == {
        "wrong-output": "step 1, model.layers.2.attn",
        "non-finite-output": "step 1, model.layers.1.attn",
        "wrong-write": "step 1, model.layers.0.attn",
        "wrong-address": "step 3, model.layers.0.attn",
    }
    assert found["wrong-output"].name == "output-factor"
    assert found["wrong-address"].name == "foreign-key"
    assert "token 7 " in found["non-finite-output"].failure.message

    for code, finding in found.items():
        path = Path(finding.case.excerpt.file)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with safe_open(path, "pt") as file:
            assert file.metadata()["kvgate_label"].startswith(places[code])
    replayed = kvgate("replay", "reference", found["wrong-output"].case.excerpt.file, cwd=tmp_path)
    assert "recorded was wrong" in replayed.stdout


@needs_triton
@needs_vllm
def test_a_sampled_watch_says_what_it_left_out_and_its_own_error_spares_the_server(tmp_path):
    done = kvgate("watch", "--", *SERVER, "resting", "plain", "nan", "broken_tap", cwd=tmp_path)
    assert "scene broken_tap: passed" in done.stdout, done.stdout + done.stderr
    result = load(tmp_path / ".kvgate/result.json")
    assert "MemoryError: no room" in result.unchecked[0]
    assert "layer 1 of model.layers.*.attn, except for NaN" in result.left_out
    (finding,) = result.findings
    assert "model.layers.1.attn" in finding.failure.location
    assert "--layer" in finding.diagnosis.lines[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", sys.executable, "-c", ""], "no worker of vLLM started"),
        (["--", sys.executable, "-c", "exit(3)"], "ended with the exit code 3"),
        (["--", "no-such-server"], "there is no such command"),
        (["--judge-on", "gpu", "--", "true"], "--judge-on takes cpu, cuda or cuda:N"),
        (["--everything", "--budget", "1", "--", "true"], "--budget does not apply"),
    ],
)
def test_a_watch_that_judged_nothing_exits_2(tmp_path, arguments, message):
    done = kvgate("watch", *arguments, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert not result_in(tmp_path)["passed_as_asked"]


def test_a_signal_stops_the_server_first(tmp_path):
    server = (
        "import signal, sys; signal.signal(15, lambda *_: sys.exit(open('stopped', 'w').close()))"
    )
    server += "; open('started', 'w'); signal.pause()"
    command = [sys.executable, "-m", "kvgate", "watch", "--", sys.executable, "-c", server]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as watch:
        assert eventually((tmp_path / "started").exists)
        watch.send_signal(signal.SIGTERM)
    assert (tmp_path / "stopped").exists()
    assert result_in(tmp_path)["unchecked"] == ["no worker of vLLM started"]
