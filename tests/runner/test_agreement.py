"""Every way in reaches the same verdict, and none passes a run in which a call went wrong."""

import dataclasses
import math
import sys
from contextlib import chdir

import pytest
from click.testing import CliRunner
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kvgate import Case
from kvgate.cli import main
from kvgate.cli.compare import _check_base
from kvgate.cli.running import Options
from kvgate.properties.spec import casefile
from tests.helpers import export_pack, run_as_port
from tests.runner import misbehaving
from tests.runner.misbehaving import TRIGGERS, UNJUDGED, WRONG

SOUND, KNOWN = "tests.runner.misbehaving:Sound", "tests.runner.misbehaving:Known"
OPTIONS = "--property=visibility", "--timeout=0.3"
# Enough for each trigger, and for a fault that shows in every seventh call.
LENGTHS = [((2, 300), (1, 9 + n)) for n in range(8)]


class Lent:
    """The tests' pool, which a command may use and close: starting workers is slow."""

    def __init__(self, pool):
        self._pool = pool
        pool.replace_servers()

    def __getattr__(self, name):
        return getattr(self._pool, name)

    def __enter__(self):
        return self._pool

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._pool.stop_at(math.inf)


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code


@pytest.fixture(scope="module", autouse=True)
def shortcuts(pool):
    """Spare the runs some work that has no bearing on their exit codes.

    They all use the tests' pool. A comparison's base is checked only once on the same cases. Only
    the first failure is shrunk, unless failures are recorded as known.
    """
    bases, full_settings = {}, Options.settings

    def shrinking_one_failure(options):
        chosen = full_settings(options)
        if options.add_known:
            return chosen
        return dataclasses.replace(chosen, effort=chosen.effort._replace(findings=1))

    def check_base_once(name, options, cases):
        if (key := (name, *cases)) not in bases:
            bases[key] = _check_base(name, options, cases)
        return bases[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Options, "pool", lambda self: Lent(pool))
        patch.setattr(Options, "settings", shrinking_one_failure)
        patch.setattr(sys.modules["kvgate.cli.compare"], "_check_base", check_base_once)
        patch.setattr("signal.signal", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def known_file(shortcuts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    known = "--known", folder / "known.json", "--add-known"
    assert command("check", KNOWN, *known, *OPTIONS, "--out", folder) == 1
    return folder / "known.json"


def exit_codes(name, known_file, folder):
    """By way in. Each is paired with whether any call of that run went wrong."""
    flag_file, beside_known = folder / "went-wrong", name.endswith("_and_known")
    file = folder / f"test_{folder.name}.py"  # pytest imports it here, so its name must be new
    file.write_text(
        "import kvgate\n"
        "from tests.runner.misbehaving import backend\n"
        f"test_mine = kvgate.gate(backend({name!r}, {str(flag_file)!r}))\n"
    )
    target, known = f"{file}:test_mine", [f"--known={known_file}"] if beside_known else []
    cases = [folder / f"{number}.json" for number in range(len(LENGTHS))]
    for path, seqs in zip(cases, LENGTHS, strict=True):
        path.write_text(casefile.dumps(Case(head_size=16, seqs=seqs)))

    def in_pytest():
        options = ["--kvgate-timeout=0.3", *(x.replace("--", "--kvgate-", 1) for x in known)]
        options += "-k", "visibility", "-p", "kvgate.plugin", "--import-mode=importlib"
        return pytest.main([str(file), *options])

    def through_files():
        port = misbehaving.backend(name.replace("hangs", "raises"), flag_file)()
        export_pack(port.capabilities, folder / "pack", unsupported=port.unsupported)
        run_as_port(port, folder / "pack")
        return command("verify", folder / "pack")

    # A search for a wrong answer ends when it finds one, however slow the machine is.
    seconds = 300 if name.startswith(WRONG) else 2
    ways = {
        "check": lambda: command("check", target, "-x", *known, *OPTIONS),
        "fuzz": lambda: command("fuzz", target, "-x", f"--time={seconds}", *known, *OPTIONS),
        "replay": lambda: command("replay", target, *cases, "--timeout=0.3"),
        "compare": lambda: command("compare", KNOWN if known else SOUND, target, *OPTIONS),
        "pytest": in_pytest,
        "verify": through_files,
    }
    if beside_known:
        del ways["verify"]  # it takes no known failures
    codes = {}
    # Seen from here, the test file has only an absolute path, by which the pool's worker finds it.
    (folder / "elsewhere").mkdir()
    with chdir(folder / "elsewhere"):
        for way, run in ways.items():
            flag_file.unlink(missing_ok=True)
            codes[way] = run(), flag_file.exists()
    return codes


def agree(action, trigger, beside_known, known_file, folder):
    name = f"{action}_when_{trigger}" + ("_and_known" if beside_known else "")
    codes = exit_codes(name, known_file, folder)
    assert [way for way, (code, went_wrong) in codes.items() if went_wrong and code != 1] == []
    if (action, trigger) == ("refuses", "unwindowed"):
        # A kernel for windows only is narrow: all that it declares is judged. But it cannot replay
        # a case without a window, and it has lost what the base of a comparison had.
        expected = dict.fromkeys(codes, 0) | {"replay": 2, "compare": 1}
        assert {way: code for way, (code, _) in codes.items()} == expected
        return
    assert {code == 0 for code, _ in codes.values()} == {action == "sound"}, codes
    if action in WRONG:
        assert all(went_wrong for _, went_wrong in codes.values()), codes
    if action in UNJUDGED:
        assert {codes[way][0] for way in ("check", "fuzz", "replay")} == {2}, codes


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("action", "trigger", "beside_known"),
    [
        ("wrong", "long", True),
        ("refuses", "long", False),
        ("sound", "always", True),
        pytest.param("sometimes", "batched", True, marks=pytest.mark.outside_ci),
        pytest.param("hangs", "long", False, marks=pytest.mark.outside_ci),
        pytest.param("exhausts", "prefill", False, marks=pytest.mark.outside_ci),
        ("raises", "unwindowed", False),
        pytest.param("nan", "prefill", True, marks=pytest.mark.outside_ci),
    ],
)
def test_every_way_in_agrees(known_file, tmp_path_factory, action, trigger, beside_known):
    agree(action, trigger, beside_known, known_file, tmp_path_factory.mktemp("run"))


@pytest.mark.sweep
@pytest.mark.outside_ci
@given(
    action=st.sampled_from(["sound", *WRONG, *UNJUDGED]),
    trigger=st.sampled_from(list(TRIGGERS)),
    beside_known=st.booleans(),
)
@settings(max_examples=12, phases=[Phase.generate])
def test_every_way_in_agrees_on_any_misbehaviour(
    known_file, tmp_path_factory, action, trigger, beside_known
):
    agree(action, trigger, beside_known, known_file, tmp_path_factory.mktemp("run"))
