"""The corrections hook Triton's internals, which differ from one release to the next."""

import pytest

from tests.helpers import OLDER_TRITONS, ROOT, folder_of_triton, python

# CI runs the oldest, and the newest is the one that every other test uses.
BETWEEN = [
    pytest.param(x, marks=[pytest.mark.sweep, pytest.mark.outside_ci]) for x in OLDER_TRITONS[1:]
]


@pytest.mark.parametrize("version", [OLDER_TRITONS[0], *BETWEEN])
def test_the_other_tests_here_pass_with_it(version, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(folder_of_triton(version)))
    found = python("-c", "import triton; print(triton.__version__)", cwd=ROOT)
    assert found.stdout.startswith(version)
    done = python("-m", "pytest", "tests/interpreter", "--ignore", __file__, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-3000:]
