"""The corrections hook Triton's internals, which differ from one release to the next."""

import pytest

from tests.helpers import OLDER_TRITONS, ROOT, folder_of_triton, python


@pytest.mark.parametrize("version", OLDER_TRITONS)
def test_the_other_tests_here_pass_with_it(version, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(folder_of_triton(version)))
    found = python("-c", "import triton; print(triton.__version__)", cwd=ROOT)
    assert found.stdout.startswith(version)
    done = python("-m", "pytest", "tests/interpreter", "--ignore", __file__, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-3000:]
