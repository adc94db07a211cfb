"""Progress and results on a terminal, or in a CI log."""

import threading
import time
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvgate.core.verdict import Verdict
from kvgate.reports import findings
from kvgate.runner.check import Progress
from kvgate.runner.result import Result

_LOG_EVERY = 15.0  # seconds between lines, where there is no terminal to redraw
_MOST_VALUES = 22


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

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()


def show(result: Result) -> None:
    out = console()
    if result.profile and result.cases:
        out.print(_properties(result), "", _coverage(result), "")
    if result.profile and any(each.quantisation for each in result.errors.values()):
        out.print(_errors(result), "")
    for note in findings.limits(result):
        out.print(f"note: {note}", style="yellow", soft_wrap=True)
    for finding in result.findings:
        headline, *body = findings.lines(result, finding)
        out.print(Text.assemble("\n", ("FAIL  ", "bold red"), (headline, "bold")), soft_wrap=True)
        out.print("\n".join(body), soft_wrap=True)
    if result.error is None:
        verdict = ("PASSED", "bold green") if result.passed else ("FAILED", "bold red")
        distinct = f"{findings.count(len(result.findings), 'distinct failure')} in " * (
            not result.passed
        )
        cases = findings.count(result.cases, "case")
        summary = f"{distinct}{cases} on {result.device}, {result.seconds:.0f} s"
        out.print(Text.assemble("\n", verdict, f"  {result.target}: {summary}"), soft_wrap=True)


def _properties(result: Result) -> Table:
    table = Table("property", box=None, pad_edge=False)
    for heading in ("passed", "failed", "named edges"):
        table.add_column(heading, justify="right")
    for name, tally in result.properties.items():
        failed = Text(str(tally.failed), "red" if tally.failed else "")
        table.add_row(name, str(tally.passed), failed, str(tally.edges))
    return table


def _errors(result: Result) -> Table:
    table = Table("RMS error on randn inputs", box=None, pad_edge=False)
    for heading in ("the kernel's", "quantisation's", "cases"):
        table.add_column(heading, justify="right")
    for name, errors in sorted(result.errors.items()):
        own = f"{errors.quantisation:.1e}" if errors.quantisation else "-"
        table.add_row(name, f"{errors.kernel:.1e}", own, str(errors.cases))
    return table


def _coverage(result: Result) -> Table:
    table = Table("covered", "values (cases)", box=None, pad_edge=False)
    for dimension, counts in result.coverage.items():
        values = list(counts)
        if all(value.isdigit() for value in values):
            values = sorted(sorted(values, key=counts.__getitem__)[-_MOST_VALUES:], key=int)
        more = [f"and {len(counts) - len(values)} more"] * (len(counts) > len(values))
        shown = [f"{value}({counts[value]})" for value in values]
        table.add_row(dimension, " ".join(shown + more) or "none")
    return table
