"""A result as Markdown, for a pull request or a job summary."""

import re

from kvgate.reports import findings, tables
from kvgate.runner.result import Result, Section

MAX_CHARACTERS = 60_000  # a comment on a pull request holds 65,536


def _text(text: str) -> str:
    """Escape text so that it cannot format anything, make a link or mention a user."""
    plain = re.sub(r"([\\`*\[\]<>|~&$!]|(?<!\w)_|_(?!\w))", r"\\\1", text)
    return re.sub(r"([@#]|:(?=/)|(?<=www)\.)", "\\1&#8203;", plain)


def _code(lines: list[str]) -> str:
    body = "\n".join(lines)
    fence = "`" * (1 + max([2, *map(len, re.findall("`+", body))]))
    return f"{fence}text\n{body}\n{fence}"


def _table(section: Section) -> str:
    columns = range(len(section.headings))
    rule = ["--:" if tables.is_numeric(section, column) else "---" for column in columns]
    head, *rows = ([*map(_text, row)] for row in (section.headings, *section.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def render(result: Result) -> str:
    word, summary = findings.verdict(result)
    blocks = [f"## kvgate: {word}", f"Target {_text(summary)}"]
    if result.findings:
        blocks.append(_table(tables.overview(result)))
    blocks += [f"### {section.title}\n\n{_table(section)}" for section in tables.added(result)]
    for number, finding in enumerate(result.findings, 1):
        blocks.append(f"### {number}. {_text(findings.printable(finding.name))}")
        blocks.append(_code(findings.lines(result, finding)))
    for section in tables.covered(result):
        blocks.append(
            f"<details><summary>{section.title}</summary>\n\n{_table(section)}\n\n</details>"
        )
    if notes := findings.limits(result):
        blocks.append("### Notes\n\n" + "\n".join(f"- Note: {_text(note)}" for note in notes))
    kept = len(blocks)
    while sum(map(len, blocks[:kept])) > MAX_CHARACTERS and kept > 1:
        kept -= 1
    if kept < len(blocks):
        blocks[kept:] = ["The rest is in report.html."]
    return "\n\n".join(blocks) + "\n"
