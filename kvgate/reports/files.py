"""The output folder: result.json, and a case file for each finding."""

import os
from pathlib import Path

import msgspec

from kvgate.core import casefile
from kvgate.core.errors import CannotRun
from kvgate.runner.result import Result


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise CannotRun(f"cannot write {path}: {error.strerror}") from None


def save_cases(result: Result, out: Path) -> None:
    for finding in result.findings:
        path = out / "failures" / casefile.filename(finding.case)
        note = f"{finding.failure.code}: {finding.failure.message.splitlines()[0][:200]}".replace(
            "±", "+-"
        )
        write_atomically(path, casefile.dumps(finding.case, note).encode())
        finding.file = str(path)


def set_aside_failures(out: Path) -> None:
    """Move an earlier run's case files to `earlier`, so that `failures` is this run's alone."""
    for path in (out / "failures").glob("*.json"):
        (out / "earlier").mkdir(exist_ok=True)
        path.replace(out / "earlier" / path.name)


def save(result: Result, out: Path) -> None:
    save_cases(result, out)
    write_atomically(out / "result.json", msgspec.json.format(msgspec.json.encode(result)) + b"\n")
