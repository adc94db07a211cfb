import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvgate.properties.evaluate import evaluate
from kvgate.properties.subject import Subject

ROOT = Path(__file__).parent.parent
HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


def python(*args, cwd):
    """A fresh process, as a user would start it."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON_INTERPRET", "PYTEST_"))}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [env.get("PYTHONPATH")])])
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


def kvgate(*args, cwd):
    return python("-m", "kvgate", *args, cwd=cwd)


def result_in(folder):
    return json.loads((folder / ".kvgate" / "result.json").read_text())


def verdict(backend, case):
    return evaluate(Subject(backend, backend.capabilities), case)


def codes(backend, case):
    return [failure.code for failure in verdict(backend, case).failures]
