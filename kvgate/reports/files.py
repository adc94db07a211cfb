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

_REPORTS = {"junit.xml": junit, "summary.md": markdown, "report.html": html}


class Folder:
    """An output folder, which is locked from the moment that this object is made.

    Several `shared` holders, such as pytest's tests, may use it at once, and each adds only case
    files. Any other holder moves the last run's case files to `earlier/`, unless `keep_failures`.
    """

    def __init__(self, path: Path, shared: bool = False, keep_failures: bool = False) -> None:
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
        for name, report in _REPORTS.items():
            text = report.render(result)
            write_atomically(self.path / name, text.encode(errors="backslashreplace"))
        # result.json is indented, but its last field, the many outcomes, has one line for each.
        encode = msgspec.json.Encoder(enc_hook=casefile.in_full).encode
        bare = msgspec.structs.replace(result, outcomes=[])
        head = msgspec.json.format(encode(bare)).removesuffix(b"]\n}")
        lines = b",".join(b"\n    " + encode(outcome) for outcome in result.outcomes)
        write_atomically(self.path / "result.json", head + lines + b"]\n}\n")

    def _save_cases(self, result: Result) -> None:
        """Write each finding's files, and remove the files of cases that have since been shrunk."""
        if self._set_aside and (result.cases or result.findings):
            for path in list(self.path.glob("failures/*")):
                if path.suffix in (".json", ".py", captures.SUFFIX):
                    (self.path / "earlier").mkdir(exist_ok=True)
                    path.replace(self.path / "earlier" / path.name)
            self._set_aside = False
        for finding in result.findings:
            finding.file = ""  # if a write fails, no report may name a file that is not there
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
        if finding.script:  # which a finding has only once it is fully shrunk
            if captures.is_captured(finding.case) and finding.case != finding.original:
                finding.file = str(path.with_suffix(captures.SUFFIX))
                captures.save(finding.case, Path(finding.file))
            write_atomically(path.with_suffix(".py"), finding.script.encode())
        return path
