import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors.torch import save_file

from kvgate import Backend
from kvgate.ports import manifest
from kvgate.ports.export import export
from kvgate.properties import operations
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from tests import HAS_TRITON

ROOT = Path(__file__).parent.parent
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
OLDER_TRITONS = ["3.6", "3.7", "3.8"]


def folder_of_triton(version):
    if not (folder := ROOT / f".venv/triton-{version}").is_dir():
        pytest.skip(f"Triton {version} is not at hand: run `make peers`")
    return folder


def environment():
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON_INTERPRET", "PYTEST_"))}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [env.get("PYTHONPATH")])])
    return env


def python(*args, cwd):
    """A fresh process, as a user would start it."""
    command, env = [sys.executable, *map(str, args)], environment()
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


def eventually(condition):
    return any(condition() or time.sleep(0.1) for _ in range(900))


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def kvgate(*args, cwd):
    return python("-m", "kvgate", *args, cwd=cwd)


def result_in(folder):
    return json.loads((folder / ".kvgate" / "result.json").read_text())


def verdict(backend, case):
    return evaluate(BackendUnderTest(backend, backend.capabilities), case)


def codes(backend, case):
    return [failure.code for failure in verdict(backend, case).failures]


def export_pack(declared, folder, properties=None, writes=False, unsupported=None):
    """Export a pack of 1 MiB. By default it has the properties of attention that a pack holds."""
    backend = Backend()
    backend.capabilities, backend.unsupported = declared, unsupported or backend.unsupported
    attention = operations.named("attention").properties
    usual = [each.name for each in attention if each.in_packs and not each.why_not(declared)]
    if writes:
        usual.append("write")
    return export(backend, properties or usual, folder, "quick", 0, 1)


def run_as_port(backend, pack):
    """Write a pack's outputs, as a port would. Where it raises, nothing is written."""
    for case, entry in manifest.load(pack).entries.items():
        batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
        backend.update_cache(batch)
        with suppress(RuntimeError):
            output, _ = backend.forward(batch)
            save_file({"output": output.clone()}, pack / entry.outputs)
