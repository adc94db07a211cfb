"""The output folder: the result in each format, and a case file and a script for each finding."""

import fcntl
from pathlib import Path
from typing import Self

import msgspec

from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.properties.spec import casefile
from kvgate.reports import html, junit, markdown
from kvgate.runner import captures
from kvgate.runner.result import Finding, Result


class Folder:
    """Holds the folder's lock from when it is made. Nothing is written before that."""

    def __init__(self, path: Path, shared: bool = False, keep_failures: bool = False) -> None:
        """Several `shared` holders may each add case files and nothing else, as pytest's do.

        Otherwise an earlier run's case files move to `earlier`, unless `keep_failures` is set.
        """
        self.path, self._shared, self._set_aside = path, shared, not (shared or keep_failures)
        self._written: set[Path] = set()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("a+")
        except OSError as error:
            raise CannotRun(f"cannot write {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise CannotRun(f"another run is using {path}: give this one its own --out") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def save(self, result: Result) -> None:
        self._save_cases(result)
        if self._shared:
            return
        # The outcomes are many, so each gets one line.
        bare = msgspec.structs.replace(result, outcomes=[])
        head = msgspec.json.format(msgspec.json.encode(bare)).removesuffix(b"]\n}")
        lines = b",".join(b"\n    " + msgspec.json.encode(outcome) for outcome in result.outcomes)
        for name, form in (("junit.xml", junit), ("summary.md", markdown), ("report.html", html)):
            write_atomically(
                self.path / name, form.render(result).encode(errors="backslashreplace")
            )
        write_atomically(self.path / "result.json", head + lines + b"]\n}\n")

    def _save_cases(self, result: Result) -> None:
        """Write each finding's files. Those of a case that has since been shrunk are removed."""
        if self._set_aside and (result.cases or result.findings):
            for path in [
                x
                for kind in ("json", "py", "safetensors")
                for x in self.path.glob(f"failures/*.{kind}")
            ]:
                (self.path / "earlier").mkdir(exist_ok=True)
                path.replace(self.path / "earlier" / path.name)
            self._set_aside = False
        for finding in result.findings:
            finding.file = ""
        current = {self._save_case(finding) for finding in result.findings}
        for path in self._written - current:
            path.unlink(missing_ok=True)
        self._written &= current

    def _save_case(self, finding: Finding) -> Path:
        path = self.path / "failures" / casefile.filename(finding.case)
        if not path.exists():
            self._written.add(path)
        message = finding.failure.message.splitlines()[0][:200].replace("±", "+-")
        text = casefile.dumps(finding.case, f"{finding.failure.code}: {message}")
        write_atomically(path, text.encode())
        finding.file = str(path)
        if (
            finding.script
            and captures.is_captured(finding.case)
            and finding.case != finding.original
        ):
            finding.file = str(path.with_suffix(captures.SUFFIX))
            captures.save(finding.case, Path(finding.file))
        if finding.script:
            write_atomically(path.with_suffix(".py"), finding.script.encode())
        return path
