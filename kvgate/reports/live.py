"""Progress on a terminal or in a CI log. A failure is printed and saved as soon as it is seen."""

import threading
import time
from contextlib import suppress
from typing import Self

import msgspec
from rich import progress

from kvgate.core.errors import CannotRun
from kvgate.core.plural import count
from kvgate.core.verdict import SYMPTOMS, Verdict
from kvgate.reports import findings
from kvgate.reports.files import Folder
from kvgate.reports.terminal import console
from kvgate.runner.result import Result
from kvgate.runner.run import Progress

_LOG_EVERY = 15.0  # seconds between lines, where there is no terminal to redraw
_SAVE_EVERY = 1.0  # seconds between saves, while a finding shrinks
UNFINISHED = "the run did not finish"


class LiveProgress(Progress):
    def __init__(self, folder: Folder | None, has_bar: bool = True) -> None:
        """Without a folder, failures are neither printed nor saved."""
        self._console, self._lock, self._folder = console(stderr=True), threading.Lock(), folder
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not (has_bar and self._console.is_terminal),
        )
        self._task = self._bar.add_task("starting", total=None)
        self._failed, self._logged_at = 0, time.monotonic()
        self._start = self._saved_at = self._logged_at
        self._printed_symptoms: set[str] = set()
        self._searching, self._saved_findings = False, 0
        self.latest: Result | None = None

    def stage(self, name: str, total: int | None = None) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(name, total=total or None)
        if self._bar.disable and total != 0:
            self._console.print(f"{name} {count(total, 'case')}" if total else name)

    def advance(self, verdict: Verdict) -> None:
        with self._lock:
            self._failed += verdict.status == "failed"
            if not self._searching:
                task = self._bar.tasks[0]
                done, total = task.completed + 1, max(task.total or 0, task.completed + 1)
                self._bar.update(self._task, completed=done, total=total)
                self._show(f"checking, {self._failed} failed", f"{done:,} of {total:,}: ")

    def search(self, result: Result, combinations: int, seconds_left: float) -> None:
        self._searching = True
        found = count(len(result.findings), "distinct failure")
        rate = result.cases / (time.monotonic() - self._start)
        self._show(
            f"{result.cases:,} cases ({rate:.0f}/s), {combinations:,} combinations, {found}, "
            f"{max(0, seconds_left):.0f} s left"
        )

    def _show(self, line: str, counts: str = "") -> None:
        self._bar.update(self._task, description=line)
        if self._bar.disable and time.monotonic() > self._logged_at + _LOG_EVERY:
            self._logged_at = time.monotonic()
            self._console.print(f"  {counts}{line}", soft_wrap=True)

    def found(self, result: Result) -> None:
        if self._folder is None:
            return
        self.latest, now = result, time.monotonic()
        if len(result.findings) != self._saved_findings or now > self._saved_at + _SAVE_EVERY:
            self._saved_findings, self._saved_at = len(result.findings), now
            with suppress(CannotRun, OSError):  # the final save will report the error
                self._folder.save(msgspec.structs.replace(result, stopped=UNFINISHED))
        for finding in result.findings:
            if (symptom := SYMPTOMS[finding.failure.code]) not in self._printed_symptoms:
                self._printed_symptoms.add(symptom)
                lines = findings.first_sight(result, finding)
                self._console.print("\n".join(lines), style="red", soft_wrap=True)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
