"""A result on a terminal, or in a CI log."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvgate.reports import findings, tables
from kvgate.runner.result import Result, Section

_LOG_WIDTH = 140  # characters, where there is no terminal to measure
_STYLES = {"PASSED": "bold green", "PARTIAL": "bold yellow", "FAILED": "bold red"}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def show(result: Result) -> None:
    out = console()
    if not out.is_terminal:
        out.width = max(out.width, _LOG_WIDTH)
    if result.findings:
        out.print(_table(tables.overview(result), one_line_rows=True), "")
    for section in tables.covered(result) + tables.added(result):
        out.print(_table(section), "")
    for note in findings.limits(result):
        out.print(f"note: {note}", style="yellow", soft_wrap=True)
    for number, finding in enumerate(result.findings, 1):
        headline, *body = findings.lines(result, finding)
        out.print(f"\nFinding {number} of {len(result.findings)}", style="dim")
        out.print(Text.assemble(("FAIL  ", "bold red"), (headline, "bold")), soft_wrap=True)
        out.print("\n".join(body), soft_wrap=True)
    if result.error is None:
        word, summary = findings.verdict(result)
        out.print(Text.assemble("\n", (word, _STYLES[word]), f"  {summary}"), soft_wrap=True)


def _table(section: Section, one_line_rows: bool = False) -> Table:
    """With `one_line_rows`, the last column is cut short where a row would not fit."""
    table = Table(box=None, pad_edge=False, title=section.title, title_justify="left")
    table.show_header = any(section.headings)
    table.title_style = "bold red" if section.fails else "bold"
    for index, heading in enumerate(section.headings):
        is_numeric = tables.is_numeric(section, index)
        table.add_column(heading, justify="right" if is_numeric else "left", overflow="fold")
    for column in table.columns[:-1]:
        column.no_wrap = one_line_rows
    for *cells, last in section.rows:
        cut_short = Text(last, no_wrap=True, overflow="ellipsis")
        table.add_row(*cells, cut_short if one_line_rows else last)
    return table
