"""A campaign survives its kernel, and its own death."""

import json
import os
import signal
import socket
import subprocess
import sys
from itertools import islice

import pytest

from kvgate import Case
from kvgate.core.choices import Choices
from kvgate.core.verdict import Verdict
from kvgate.properties.spec import casefile
from kvgate.runner.run import Progress, Settings
from kvgate.runner.search.campaign import Campaign
from kvgate.runner.search.check import check
from kvgate.runner.search.fuzz import fuzz as run_fuzz
from kvgate.runner.search.steering import Steering
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from kvgate.runner.workers.server import choose_device
from tests.helpers import ROOT, alive, environment, eventually, kvgate, python, result_in

TARGETS = "tests.runner.targets"
QUICKLY = "--property", "needles", "-n", "1", "--device", "cpu"


class Until(Progress):
    """Ends a search as Ctrl-C does, after enough cases: a time would depend on the machine."""

    def __init__(self, enough):
        self.enough = enough

    def search(self, result, combinations, seconds_left):
        if self.enough(result):
            self.enough = lambda result: False
            raise KeyboardInterrupt


def fuzz(pool, name, out, enough, **settings):
    settings = Settings(properties=["needles"], **settings)
    target = Target(f"{TARGETS}:{name}", timeout=0.4)
    return run_fuzz(pool, target, settings, Campaign(out, None, name), 200, Until(enough))


def shrunk(result):
    return any(finding.entries for finding in result.findings)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "code"), [("Aborts", "crashed"), ("Hangs", "hung")])
def test_a_lost_worker_is_shrunk_and_kept_and_the_search_goes_on(name, code, pool, tmp_path):
    result = fuzz(pool, name, tmp_path, lambda result: shrunk(result) and result.cases > 60)
    (finding,) = result.findings
    assert (finding.failure.code, finding.case.seqs, finding.case.window) == (code, ((1, 1),), 2)
    assert finding.case in map(casefile.load, tmp_path.glob("corpus/*.json"))

    again = fuzz(pool, name, tmp_path, shrunk)
    assert again.findings[0].original == finding.case  # from the corpus, before anything else


@pytest.mark.parametrize("which", [1, 2, 3])
def test_every_shard_runs_its_whole_corpus(which, pool, tmp_path):
    failing = Case(head_size=16, window=2, seqs=((1, 3),))
    Campaign(tmp_path, None, "").keep(failing, "wrong-output")
    result = fuzz(pool, "TwoBugs", tmp_path, lambda result: True, shard=(which, 3))
    assert [finding.case for finding in result.findings] == [failing]


@pytest.mark.sweep
def test_a_killed_campaign_loses_nothing_and_leaves_no_process(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, pathlib, time\n"
        f"from {TARGETS} import Small\n"
        "class Stuck(Small):\n"
        "    calls, start = 0, None\n"
        "    def forward(self, b):\n"
        "        self.start, self.calls = self.start or time.time(), self.calls + 1\n"
        "        due = self.calls > 30 and time.time() > self.start + 2\n"
        "        if due and not os.path.exists('pids'):\n"
        "            pathlib.Path('pids').write_text(f'[{os.getpid()}, {os.getppid()}]')\n"
        "            time.sleep(1000)\n"
        "        return super().forward(b)\n"
    )
    command = [sys.executable, "-m", "kvgate", "fuzz", "stuck.py:Stuck", *QUICKLY]
    patient = "--time", "5m", "--timeout", "200"
    run = subprocess.Popen([*command, *patient], cwd=tmp_path, env=environment())
    pids, out = tmp_path / "pids", tmp_path / ".kvgate"
    assert eventually(lambda: pids.exists() and pids.read_text())
    saved = (out / "result.json").read_bytes()
    rivals = [
        kvgate(*arguments, cwd=tmp_path)
        for arguments in (
            command[3:],
            ["check", "reference"],
            ["replay", "reference", ROOT / "tests/samples/case-v1.json"],
            ["compare", "reference", "reference"],
            ["verify", ROOT / "tests/samples/pack-v1"],
            ["export"],
        )
    ]
    run.kill()
    run.wait()
    assert {(x.returncode, "another run is using" in x.stderr) for x in rivals} == {(2, True)}
    assert (out / "result.json").read_bytes() == saved
    assert eventually(lambda: not any(map(alive, json.loads(pids.read_text()))))
    assert result_in(tmp_path)["passed"] is False

    (running,) = map(casefile.load, out.glob("running/*.json"))
    before = json.loads((out / "campaign.json").read_text())
    assert Campaign(out, None, before["subject"]).replays == [running]

    run = subprocess.Popen([*command, "--time", "5m"], cwd=tmp_path, env=environment())
    assert eventually(lambda: not list(out.glob("corpus/*.json")))  # it passed, and was let go
    run.send_signal(signal.SIGTERM)
    assert run.wait() == 2
    assert (
        f"went on from {before['cases']:,} cases of earlier runs" in result_in(tmp_path)["caveats"]
    )
    assert json.loads((out / "campaign.json").read_text())["jobs"] >= before["jobs"] > 0


def test_a_search_ends_on_time_and_its_script_shows_the_failure(tmp_path):
    target = "tests.faults.in_visibility:TopLeftCausal"
    run = kvgate("fuzz", target, "--time", "1m30s", "-x", *QUICKLY, cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    (script,) = tmp_path.glob(".kvgate/failures/*.py")
    shown = python(script, cwd=tmp_path)
    assert "AssertionError: kernel:" in shown.stderr
    script.write_text(script.read_text().replace(target, "reference"))
    assert python(script, cwd=tmp_path).returncode == 0


def test_steering_prefers_what_is_new_and_what_is_close():
    steering, plain = Steering(), Case(window=3, seqs=((2, 40),))
    steering.record(plain, Verdict("passed", margins={"census": 0.9}))
    steering.record(Case(alibi=True), Verdict("passed", margins={"census": 0.01}))
    assert 0 == steering.novelty(plain) < steering.novelty(plain.but(alibi=True))
    near = list(islice(steering.neighbours(Choices.seeded("0")), 20))
    assert {case.layer for case in near} == {plain.layer}
    assert len({case.seqs for case in near}) > 2


def test_shards_split_a_run(pool):
    def cases(shard):
        settings = Settings(properties=["needles"], shard=shard)
        return check(pool, Target(f"{TARGETS}:Small"), settings).cases

    assert 0 < cases((1, 2)) == cases(None) - cases((2, 2))


def test_workers_take_the_gpus_in_turn(monkeypatch):
    for name, value in {"is_available": True, "device_count": 2, "set_device": None}.items():
        monkeypatch.setattr(f"torch.cuda.{name}", lambda *_, value=value: value)
    assert [choose_device("auto", worker) for worker in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert choose_device("cuda:1", 0) == "cuda:1"


@pytest.fixture
def gateways(tmp_path):
    """Two socket servers on this machine, by their specs."""
    servers = {}
    try:
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            server = servers[f"socket={address}"] = subprocess.Popen(
                command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE
            )
            assert b"Accept loop" in server.stdout.readline()
        yield servers
    finally:
        for server in servers.values():
            os.kill(server.pid, signal.SIGKILL)
            server.communicate()


@pytest.mark.sweep
def test_two_socket_gateways_share_a_run(gateways, tmp_path):
    specs = [f"--tx={spec}" for spec in gateways]
    run = kvgate("fuzz", f"{TARGETS}:Aborts", "--time", "15s", *QUICKLY, *specs, cwd=tmp_path)
    result = result_in(tmp_path)
    assert (run.returncode, result["findings"][0]["failure"]["code"]) == (1, "crashed")
    assert sum("cases ran on socket=" in note for note in result["caveats"]) == 2

    def children(server):
        return subprocess.run(["pgrep", "-P", str(server.pid)], capture_output=True).stdout

    assert eventually(lambda: not any(map(children, gateways.values())))


@pytest.mark.sweep
@pytest.mark.parametrize("silent", [1, 2])
def test_a_host_that_goes_silent_is_given_up(silent, gateways, tmp_path, monkeypatch):
    monkeypatch.setattr("kvgate.runner.workers.hosts.SILENCE", 5)
    to_stop = list(gateways.values())[:silent]

    class Freezes(Progress):
        def advance(self, verdict):
            while to_stop:
                to_stop.pop().send_signal(signal.SIGSTOP)

    settings, campaign = Settings(properties=["needles"]), Campaign(tmp_path, None, "")
    with Pool("cpu", 1, list(gateways)) as pool:
        result = run_fuzz(pool, Target(f"{TARGETS}:Small"), settings, campaign, 12, Freezes())
        assert len(pool.hosts.lost) == silent
    assert result.passed if silent == 1 else "was lost" in result.error
