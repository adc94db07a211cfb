"""`@kvgate.gate` in a user's own test suite."""

import json
import re
import shutil

import pytest

import kvgate
from kvgate.properties.ops.attention.gate import gated
from tests.helpers import ROOT, needs_triton, python

ONE_WORKER = "--kvgate-workers=1"


def run_pytest(folder, *arguments):
    return python(
        "-m", "pytest", "-p", "kvgate.plugin", "--kvgate-device=cpu", *arguments, cwd=folder
    )


@pytest.mark.sweep
@needs_triton
@pytest.mark.parametrize("parallel", [[], ["-n", "2"]], ids=["plain", "xdist"])
def test_a_sound_kernel_passes_and_a_buggy_one_shows_its_shrunk_case(parallel, tmp_path):
    source = (ROOT / "examples/decode_kernel.py").read_text()
    unaffected = """
def test_needles_leave_this_process_compiling():
    import os
    assert "TRITON_INTERPRET" not in os.environ
    assert isinstance(_decode, triton.JITFunction)
"""
    (tmp_path / "test_mine.py").write_text(source + unaffected)
    run = run_pytest(tmp_path, "-k", "needles", *parallel)
    assert "1 failed, 2 passed" in run.stdout, run.stdout
    assert "FAILED test_mine.py::test_buggy[needles]" in run.stdout
    assert "1 query on 545 keys" in run.stdout
    assert "interpreted, not compiled" in run.stdout
    assert (
        tmp_path / re.search(r"kvgate replay test_mine.py:test_buggy (\S+)", run.stdout)[1]
    ).exists()


@pytest.mark.sweep
def test_backends_marks_and_packages_are_collected(tmp_path):
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite/__init__.py").touch()
    shutil.copy(ROOT / "tests/faults/model.py", tmp_path / "suite")
    (tmp_path / "suite/test_mine.py").write_text(
        """
import kvgate, pytest
from .model import Model

test_class = kvgate.gate(Model)

@pytest.mark.skip
@kvgate.gate
def test_marked(batch): ...

@kvgate.gate
class TestRefusing(Model):
    capabilities = kvgate.Capabilities(page_sizes=[16], head_sizes=[16])

    def unsupported(self, case):
        return "not today"
"""
    )
    run = run_pytest(tmp_path, "-k", "repeat or (Refusing and visibility)", "-v", ONE_WORKER)
    for outcome in (
        "class[repeat] PASSED",
        "marked[repeat] SKIPPED",
        "Refusing[visibility] FAILED",
    ):
        assert outcome in run.stdout, run.stdout
    assert "nothing was checked: refused (not today)" in run.stdout


def test_a_write_kernel_that_refuses_every_case_fails(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import kvgate\n"
        "from tests.runner.targets import OnlyWrites\n"
        "@kvgate.gate\n"
        "class TestMine(OnlyWrites):\n"
        "    def unsupported(self, case): return 'not today'\n"
    )
    run = run_pytest(tmp_path, ONE_WORKER)
    assert (run.returncode, "FAILED test_mine.py::TestMine[write]" in run.stdout) == (1, True)


@pytest.mark.sweep
def test_the_settings_for_workers_and_model_are_obeyed(tmp_path):
    config = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 240}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "pyproject.toml").write_text('[tool.kvgate]\nworkers = 1\nmodel = "config.json"')
    (tmp_path / "test_mine.py").write_text(
        "import os, pathlib, kvgate\n"
        "from tests.faults.model import Model\n"
        "@kvgate.gate\n"
        "def test_mine(b):\n"
        "    pathlib.Path(f'seen-{os.getppid()}-{b.query.shape[2]}').touch()\n"
        "    return Model().forward(b)[0]\n"
    )
    assert run_pytest(tmp_path, "-k", "needles").returncode == 0
    assert [path.name.split("-")[2] for path in tmp_path.glob("seen-*")] == ["40"]


def test_the_plugin_loads_neither_torch_nor_triton(tmp_path):
    script = (
        "import sys, kvgate, kvgate.plugin, kvgate.cli; print({'torch', 'triton'} & {*sys.modules})"
    )
    assert python("-c", script, cwd=tmp_path).stdout.strip() == "set()"


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"features": {"windows"}}, "did you mean 'window'"),
        ({"page_size": [16]}, "did you mean 'page_sizes'"),
        ({"page_sizes": [0]}, "positive ints"),
        ({"dtypes": []}, "nothing to check"),
        ({"layout": "NHD"}, "did you mean 'nhd'"),
    ],
)
def test_a_wrong_declaration_says_what_is_wrong(declared, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kvgate.gate(**declared)


def test_one_function_can_be_gated_in_two_ways():
    def kernel(b):
        return b

    small, large = (kvgate.gate(page_sizes=[size])(kernel) for size in (1, 544))
    assert [gated(x).capabilities.page_sizes for x in (small, large)] == [(1,), (544,)]
    assert small("batch") == "batch"


def test_a_gated_function_cannot_take_fixtures():
    with pytest.raises(TypeError, match="runs in a worker process"):
        kvgate.gate(lambda batch, tmp_path: None)
