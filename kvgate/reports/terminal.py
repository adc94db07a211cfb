"""Progress and results on a terminal, or in a CI log."""

import threading
import time
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvgate.core.verdict import Verdict
from kvgate.reports import findings, tables
from kvgate.runner.check import Progress
from kvgate.runner.result import Result

_LOG_EVERY = 15.0  # seconds between lines, where there is no terminal to redraw


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


class LiveProgress(Progress):
    def __init__(self) -> None:
        self._console, self._lock = console(stderr=True), threading.Lock()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._failed, self._logged = 0, time.monotonic()
        self._start = self._logged

    def stage(self, name: str, total: int | None = None) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(name, total=total)
        if self._bar.disable:
            self._console.print(f"{name} {total:,} cases" if total else name)

    def advance(self, verdict: Verdict) -> None:
        with self._lock:
            self._failed += verdict.status == "failed"
            self._bar.update(self._task, advance=1, description=f"checking, {self._failed} failed")
            if self._bar.disable and time.monotonic() > self._logged + _LOG_EVERY:
                task, self._logged = self._bar.tasks[0], time.monotonic()
                self._console.print(
                    f"  {task.completed:,} of {task.total:,}, {self._failed} failed"
                )

    def search(self, result: Result, combinations: int, seconds_left: float) -> None:
        now = time.monotonic()
        if now > self._logged + (_LOG_EVERY if self._bar.disable else 0.1):
            self._logged, found = now, findings.count(len(result.findings), "distinct failure")
            line = (
                f"{result.cases:,} cases ({result.cases / (now - self._start):.0f}/s), "
                f"{combinations:,} combinations, {found}, {max(0, seconds_left):.0f} s left"
            )
            self._bar.update(self._task, description=line)
            if self._bar.disable:
                self._console.print(f"  {line}", soft_wrap=True)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()


def show(result: Result) -> None:
    out = console()
    out.width = out.width if out.is_terminal else max(out.width, 110)
    for section in tables.sections(result):
        table = Table(box=None, pad_edge=False, title=section.title, title_justify="left")
        table.show_header = any(section.headings)
        table.title_style = "bold red" if section.fails else "bold"
        for index, heading in enumerate(section.headings):
            numeric = tables.numeric(section, index)
            table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
        for row in section.rows:
            table.add_row(*row)
        out.print(table, "")
    for note in findings.limits(result):
        out.print(f"note: {note}", style="yellow", soft_wrap=True)
    for finding in result.findings:
        headline, *body = findings.lines(result, finding)
        out.print(Text.assemble("\n", ("FAIL  ", "bold red"), (headline, "bold")), soft_wrap=True)
        out.print("\n".join(body), soft_wrap=True)
    if result.error is None:
        word, summary = findings.verdict(result)
        style = "bold green" if result.passed else "bold red"
        out.print(Text.assemble("\n", (word, style), f"  {summary}"), soft_wrap=True)
