"""The interpreter runs code that cannot compile, so compile it too."""

from pathlib import Path

import pytest

from tests.helpers import python


@pytest.mark.parametrize(("arch", "shared"), [(90, 232448), (86, 101376)])
def test_kernels_compile_and_fit(arch, shared, tmp_path):
    run = python(Path(__file__).with_name("compile_ahead.py"), arch, shared, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert set(run.stdout.split()) == {"_schedule", "attend", "merge", "_write"}
