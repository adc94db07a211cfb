"""Every way in reaches the same verdict, and none passes a run in which a call went wrong."""

import math
from contextlib import chdir

import pytest
from click.testing import CliRunner
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from kvgate import Case
from kvgate.cli import main
from kvgate.ports.export import export
from kvgate.properties.spec import casefile
from tests.helpers import python, run_as_port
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

    def __getattr__(self, name):
        return getattr(self._pool, name)

    def __enter__(self):
        self._pool.replace_servers()
        return self._pool

    def __exit__(self, *_):
        self._pool.stop_at(math.inf)


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code


@pytest.fixture(scope="module")
def known_file(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvgate.cli.running.Options.pool", lambda self: Lent(pool))
        patch.setattr("signal.signal", lambda *_: None)
        known = "--known", folder / "known.json", "--add-known"
        assert command("check", KNOWN, *known, *OPTIONS, "--out", folder) == 1
        yield folder / "known.json"


def exit_codes(name, known_file, folder):
    """By way in. Each is paired with whether any call of that run went wrong."""
    flag_file, beside_known = folder / "went-wrong", name.endswith("_and_known")
    file = folder / "test_mine.py"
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
        options += "-k", "visibility", "-p", "kvgate.plugin", "--kvgate-workers=1"
        return python("-m", "pytest", file, *options, cwd=folder).returncode

    def through_files():
        port = misbehaving.backend(name.replace("hangs", "raises"), flag_file)()
        export(port.capabilities, port.unsupported, False, folder / "pack", "quick", 0, 1)
        run_as_port(port, folder / "pack")
        return command("verify", "pack")

    ways = {
        "check": lambda: command("check", target, "-x", *known, *OPTIONS),
        "fuzz": lambda: command("fuzz", target, "-x", "--time=2s", *known, *OPTIONS),
        "replay": lambda: command("replay", target, *cases, "--timeout=0.3"),
        "compare": lambda: command("compare", KNOWN if known else SOUND, target, *OPTIONS),
        "pytest": in_pytest,
        "verify": through_files,
    }
    if beside_known:
        del ways["verify"]  # it takes no known failures
    codes = {}
    with chdir(folder):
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
    if action in UNJUDGED:
        assert {codes[way][0] for way in ("check", "fuzz", "replay")} == {2}, codes


@pytest.mark.sweep
@given(
    action=st.sampled_from(["sound", *WRONG, *UNJUDGED]),
    trigger=st.sampled_from(list(TRIGGERS)),
    beside_known=st.booleans(),
)
@example(action="wrong", trigger="long", beside_known=True)
@example(action="refuses", trigger="long", beside_known=False)
@example(action="sound", trigger="always", beside_known=True)
@example(action="sometimes", trigger="batched", beside_known=True)
@example(action="hangs", trigger="long", beside_known=False)
@example(action="exhausts", trigger="prefill", beside_known=False)
@example(action="raises", trigger="unwindowed", beside_known=False)
@example(action="nan", trigger="prefill", beside_known=True)
@settings(max_examples=12, phases=[Phase.explicit, Phase.generate])
def test_every_way_in_agrees_on_any_misbehaviour(
    known_file, tmp_path_factory, action, trigger, beside_known
):
    agree(action, trigger, beside_known, known_file, tmp_path_factory.mktemp("run"))
