"""The command line, from a folder outside the checkout."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from kvgate.properties.spec import casefile
from tests.helpers import ROOT, alive, environment, eventually, kvgate, needs_triton, result_in
from tests.ports.in_process import kvgate_here

CPU = "--device", "cpu"


@pytest.mark.sweep
@needs_triton
def test_the_buggy_example_fails_and_its_case_replays(pool, tmp_path):
    shutil.copy(ROOT / "examples/decode_kernel.py", tmp_path / "my kernel.py")
    run = kvgate(
        "check", "my kernel.py:test_buggy", "--property", "visibility", "-x", "-n", 1, cwd=tmp_path
    )
    assert run.returncode == 1, run.stderr
    assert "1 query on 545 keys" in run.stdout
    assert "never read key 544" in run.stdout
    assert result_in(tmp_path)["passed"] is False

    (command,) = [shlex.split(line) for line in run.stdout.splitlines() if "kvgate replay" in line]
    assert kvgate(*command[1:], cwd=tmp_path).returncode == 1
    sound = tmp_path / "my kernel.py:test_sound"
    assert kvgate_here("replay", sound, command[3], cwd=tmp_path, pool=pool).exit_code == 0
    assert (result_in(tmp_path)["passed"], result_in(tmp_path)["cases"]) == (True, 1)

    # A later check keeps the earlier failure, but not among its own.
    later = kvgate_here("check", "reference", "--property", "repeat", cwd=tmp_path, pool=pool)
    assert later.exit_code == 0
    assert not list((tmp_path / ".kvgate/failures").iterdir())
    assert len(list((tmp_path / ".kvgate/earlier").glob("*.json"))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "tritn"], "did you mean 'triton'"),
        (["check", "missing.py:x"], "no such file"),
        (["check", "HERE/broken.py:x"], "ZeroDivisionError: division by zero (broken.py:1)"),
        (["check", "HERE/plain.py:forward"], "not decorated with @kvgate.gate"),
        (["check", "vllm-triton", "--source", "HERE"], "the folder that holds vllm/"),
        (["check", "--device", "tpu"], "unknown device"),
        (["check", "--device", "cuda:99"], "torch sees"),
        (["check", "tests.runner.targets:RefusesEverything", "--property", "repeat"], "not today"),
        (["replay", "reference", "missing.json"], "No such file"),
        (["replay", "tests.runner.targets:Small", "sinks.json"], "sinks is not declared"),
    ],
)
def test_what_cannot_run_exits_two_and_leaves_no_pass_behind(arguments, message, pool, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "plain.py").write_text("def forward(batch): ...")
    (tmp_path / "sinks.json").write_text('{"version": 1, "seqs": [[1, 1]], "sinks": true}')
    (tmp_path / ".kvgate").mkdir()
    (tmp_path / ".kvgate/result.json").write_text('{"passed": true}')
    arguments = [word.replace("HERE", str(tmp_path)) for word in arguments]
    if "--device" in arguments:  # a pool is made for one device
        run = kvgate_here(*arguments, "-n1", cwd=tmp_path)
    else:
        run = kvgate_here(*arguments, cwd=tmp_path, pool=pool)
    assert (run.exit_code, "Traceback" in run.output) == (2, False)
    assert message in run.output
    assert result_in(tmp_path)["passed"] is False


def test_a_replay_of_several_files_lists_what_became_of_each(pool, tmp_path):
    cases = {"a.json": {}, "b.json": {"window": 2}, "c.json": {"page_size": 16, "chunk": 4}}
    for name, fields in cases.items():
        (tmp_path / name).write_text(json.dumps({"version": 2, "seqs": [[1, 9]], **fields}))
    target = "tests.faults.in_visibility:WindowInclusive"
    run = kvgate_here("replay", target, *cases, cwd=tmp_path, pool=pool)
    rows = [line.split(maxsplit=1) for line in run.output.splitlines()]
    listed = {row[0]: row[1].strip() for row in rows if row and row[0] in cases}
    assert listed == {"a.json": "passed", "b.json": "failed: wrong-output", "c.json": "not checked"}
    assert run.exit_code == 1


def test_compare_refuses_an_option_for_timing_when_it_times_nothing(tmp_path):
    run = kvgate_here("compare", "reference", "reference", "--threshold=1", cwd=tmp_path)
    assert (run.exit_code, "need --bench" in run.output) == (2, True)


def test_a_failure_is_saved_and_printed_when_it_is_seen(tmp_path):
    command = [sys.executable, "-m", "kvgate", "check", "tests.runner.targets:FourBugs", "-n1"]
    run = subprocess.Popen(command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE)
    assert any(line.startswith(b"failed: ") for line in run.stderr)
    run.kill()
    run.communicate()
    assert result_in(tmp_path)["findings"]
    assert list(tmp_path.glob(".kvgate/failures/*.json"))


def test_a_full_disk_does_not_cost_the_finding(tmp_path):
    """The kernel's first call leaves no room where failures are saved."""
    (tmp_path / "mine.py").write_text(
        "import pathlib, kvgate\n"
        "@kvgate.gate\n"
        "def mine(batch):\n"
        "    pathlib.Path('.kvgate/failures').touch()\n"
        "    return batch.output.fill_(7)\n"
    )
    run = kvgate("check", "mine.py:mine", "--property=needles", "-x", "-n1", cwd=tmp_path)
    assert (run.returncode, "stopped early: cannot write" in run.stdout) == (1, True), run.stdout
    (line,) = [line for line in run.stdout.splitlines() if line.startswith("  case: ")]
    assert casefile.parse(json.loads(line.removeprefix("  case: "))).seqs == ((1, 1),)


def test_a_kernels_words_stay_text(tmp_path):
    case = tmp_path / "case.json"
    case.write_text('{"version": 1, "seqs": [[1, 1]]}')
    run = kvgate("replay", "tests.runner.targets:RaisesMarkup", case, *CPU, cwd=tmp_path)
    assert (run.returncode, "\x1b" in run.stdout) == (1, False)
    assert r"ValueError: [bold]\x1b[2J[/nonsense]" in run.stdout


@pytest.mark.sweep
def test_everything_but_triton_targets_works_without_triton(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        assert (
            kvgate(
                "check", "reference", "--property", "repeat", "-n", 1, *CPU, cwd=tmp_path
            ).returncode
            == 0
        )
        run = kvgate("check", "-n", 1, *CPU, cwd=tmp_path)
    assert (run.returncode, "needs Triton" in run.stderr) == (2, True)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_its_run(how, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, pathlib, time, kvgate\n"
        "@kvgate.gate\n"
        "def stuck(batch):\n"
        "    pathlib.Path('pids').write_text(f'[{os.getpid()}, {os.getppid()}]')\n"
        "    time.sleep(1000)\n"
    )
    command = [
        sys.executable,
        "-m",
        "kvgate",
        "check",
        "stuck.py:stuck",
        "-n",
        "1",
        "--property",
        "repeat",
    ]
    run = subprocess.Popen([*command, *CPU], cwd=tmp_path, env=environment())

    pids = tmp_path / "pids"
    assert eventually(lambda: pids.exists() and pids.read_text())
    run.send_signal(how)
    assert run.wait() == (2 if how == signal.SIGTERM else -how)
    assert eventually(lambda: not any(map(alive, json.loads(pids.read_text()))))
    assert result_in(tmp_path)["passed"] is False


@pytest.mark.sweep
def test_neither_an_ascii_terminal_nor_a_broken_note_costs_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    entry = {"case": {"seqs": [[1, 9]], "window": 2}, "code": "wrong-output", "note": "Zoë \ud83d"}
    (tmp_path / "known.json").write_text(json.dumps({"version": 1, "failures": [entry]}))
    options = "--known=known.json", "--property=needles", "-x", "-n1", *CPU
    run = kvgate("check", "tests.runner.targets:FourBugs", *options, cwd=tmp_path)
    assert (run.returncode, "Traceback" in run.stderr) == (1, False), run.stderr
    assert "Zo\\xeb ?" in run.stdout
