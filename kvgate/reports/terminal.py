"""A result on a terminal, or in a CI log."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvgate.reports import findings, tables
from kvgate.runner.result import Result

_STYLES = {"PASSED": "bold green", "PARTIAL": "bold yellow", "FAILED": "bold red"}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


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
        style = _STYLES[word]
        out.print(Text.assemble("\n", (word, style), f"  {summary}"), soft_wrap=True)
