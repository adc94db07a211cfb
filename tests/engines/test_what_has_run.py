"""The page of the backends that have run agrees with trying them."""

import click
import pytest

from benchmarks.what_has_run import section
from tests import helpers
from tests.helpers import ROOT, needs_triton

PEERS = ROOT / ".venv/peers"
RUN = {"posed": "sm90", "ran": "The gate.", "result": "Passes."}
TRIES = {
    "sm90": {"A": None, "B": "B takes no plain layer on this GPU: compute capability is too low"},
    "sm100": {"A": None, "B": "the target lacks a module"},
}


def test_a_backend_that_has_not_run_is_listed_with_its_furthest_try():
    text = section("vLLM", {"A": RUN}, TRIES)
    assert "1 of 2 have run" in text
    assert "| `B` | sm100 | the target lacks a module |" in text


@pytest.mark.parametrize(
    ("runs", "message"),
    [({}, "A can run"), ({"A": RUN, "B": RUN}, "B no longer runs"), ({"C": RUN}, "no backend C")],
)
def test_a_record_that_the_tries_contradict_is_refused(runs, message):
    with pytest.raises(click.ClickException, match=message):
        section("vLLM", runs, TRIES)


@needs_triton
@pytest.mark.sweep
@pytest.mark.outside_ci
@pytest.mark.skipif(not (PEERS / "sglang").is_dir(), reason="the engines are not unpacked")
def test_the_page_is_what_its_script_writes():
    done = helpers.python("-m", "benchmarks.what_has_run", PEERS, cwd=ROOT)
    assert done.stdout == (ROOT / "docs/what-has-run.md").read_text(encoding="utf-8"), done.stderr
