"""Reading compute-sanitizer's log. tests/test_on_a_gpu.py runs the tool itself."""

import pytest

from kvgate.core.errors import CannotRun
from kvgate.runner.workers import compute_sanitizer
from tests import helpers

REPORT = """========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 2 bytes
=========     at attend+0x70 in /src/mine.py:24
=========     by thread (0,0,0) in block (0,0,0)
=========
========= Invalid __global__ write of size 2 bytes
"""


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(compute_sanitizer, "program", lambda: "compute-sanitizer")
    return tmp_path / "log"


def test_a_report_belongs_to_one_case(log):
    sanitizer = compute_sanitizer.Sanitizer("memcheck", log)
    assert sanitizer.failure() is None
    log.write_text(REPORT)
    failure = sanitizer.failure()
    assert (failure.code, failure.location) == ("out-of-bounds", "mine.py:24")
    assert "write" not in failure.message
    assert sanitizer.failure() is None


def test_the_tools_own_trouble_is_not_the_kernels(log):
    log.write_text("========= Error: Device not supported\n")
    with pytest.raises(CannotRun, match="Device not supported"):
        compute_sanitizer.Sanitizer("memcheck", log).failure()


def test_it_needs_a_gpu(tmp_path):
    done = helpers.kvgate("check", "--device", "cpu", "--sanitize", "memcheck", cwd=tmp_path)
    assert done.returncode == 2
    assert "--sanitize" in done.stderr + done.stdout
