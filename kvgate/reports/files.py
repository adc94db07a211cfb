"""The output folder: the result in each format, and a case file and a script for each finding."""

from pathlib import Path

import msgspec

from kvgate.core import casefile
from kvgate.core.atomic import write_atomically
from kvgate.reports import html, junit, markdown
from kvgate.runner.result import Result


def save_cases(result: Result, out: Path) -> None:
    for finding in result.findings:
        path = out / "failures" / casefile.filename(finding.case)
        note = f"{finding.failure.code}: {finding.failure.message.splitlines()[0][:200]}".replace(
            "±", "+-"
        )
        write_atomically(path, casefile.dumps(finding.case, note).encode())
        finding.file = str(path)
        if finding.script:
            write_atomically(path.with_suffix(".py"), finding.script.encode())


def set_aside_failures(out: Path) -> None:
    """Move an earlier run's case files to `earlier`, so that `failures` is this run's alone."""
    for path in [p for suffix in ("json", "py") for p in out.glob(f"failures/*.{suffix}")]:
        (out / "earlier").mkdir(exist_ok=True)
        path.replace(out / "earlier" / path.name)


def discard(cases: set[str]) -> None:
    """Of findings that turned out to be the same as another."""
    for path in map(Path, cases):
        path.unlink(missing_ok=True)
        path.with_suffix(".py").unlink(missing_ok=True)


def save(result: Result, out: Path) -> None:
    save_cases(result, out)
    for name, render in (("junit.xml", junit), ("summary.md", markdown), ("report.html", html)):
        write_atomically(out / name, render.render(result).encode(errors="backslashreplace"))
    # The outcomes are many, so each gets one line.
    head = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(result, outcomes=[])))
    lines = b",".join(b"\n    " + msgspec.json.encode(outcome) for outcome in result.outcomes)
    write_atomically(out / "result.json", head.removesuffix(b"]\n}") + lines + b"]\n}\n")
