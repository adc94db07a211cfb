"""A result's tables as plain text cells, so that every format shows the same ones."""

import re
from collections import Counter

from kvgate.reports.findings import printable
from kvgate.runner.result import WATCH, Finding, Result, Section

_MOST_VALUES = 22  # that are listed for one numeric setting
_MOST_SWEEPS = 4


def overview(result: Result) -> Section:
    """Return one row for each finding. A result lists the most reachable findings first."""
    has_reach = any(finding.reach for finding in result.findings)
    headings = ["#", "failure", "property", *(["reached by"] if has_reach else []), "layer"]
    rows = []
    for number, finding in enumerate(result.findings, 1):
        row = [str(number), finding.name, finding.case.property]
        if has_reach:
            row.append(_reached_by(finding))
        is_watched = result.profile == WATCH
        row.append(finding.failure.location if is_watched else finding.case.layer_text())
        rows.append([printable(cell) for cell in row])
    return Section("Findings", headings, rows, fails=True)


def _reached_by(finding: Finding) -> str:
    reach = finding.reach
    if reach is None or (reach.untried and not reach.models):
        return "not settled"
    if not reach.models:
        return "no model"
    first, *others = reach.models
    models = f"{first} and {len(others)} more" if others else first
    return f"{models}, conditionally" if reach.needs else models


def added(result: Result) -> list[Section]:
    """Return the tables that the command added, such as a replay's files. Failures come first."""
    return _shown(sorted(result.sections, key=lambda section: not section.fails))


def covered(result: Result) -> list[Section]:
    """Return the tables of what a search covered. A replay lists only the events that happened."""
    if not result.profile:
        events = result.coverage.get("events", {})
        rows = [[event, f"{cases:,}"] for event, cases in events.items()]
        return _shown([Section("What happened", ["event", "cases"], rows)])
    tables = _properties, _coverage, _largest, _swept, _errors
    return _shown([table(result) for table in tables])


def _shown(sections: list[Section]) -> list[Section]:
    return [
        Section(s.title, s.headings, [[*map(printable, row)] for row in s.rows], s.fails)
        for s in sections
        if s.rows
    ]


def is_numeric(section: Section, column: int) -> bool:
    return all(re.fullmatch(r"[-+±\d,.e%x]*", row[column]) for row in section.rows)


def _properties(result: Result) -> Section:
    headings = ["property", "passed", "failed"]
    if any(tally.edges for tally in result.properties.values()):
        headings.append("named edges")
    rows = [
        [name, f"{tally.passed:,}", f"{tally.failed:,}", str(tally.edges)][: len(headings)]
        for name, tally in result.properties.items()
    ]
    return Section("Properties", headings, rows)


def _coverage(result: Result) -> Section:
    rows = []
    for setting, counts in result.coverage.items():
        values = list(counts)
        if all(value.isdigit() for value in values):
            commonest = Counter(counts).most_common(_MOST_VALUES)
            values = sorted((value for value, _ in commonest), key=int)
        shown = [f"{value}({counts[value]})" for value in values]
        if len(counts) > len(values):
            shown.append(f"and {len(counts) - len(values)} more")
        rows.append([setting, " ".join(shown) or "none"])
    return Section("Covered", ["setting", "values (cases)"], rows)


def _largest(result: Result) -> Section:
    rows = [[what, f"{size:,}"] for what, size in result.largest.items()]
    return Section("Largest judged, each in some case", ["", ""], rows)


def _swept(result: Result) -> Section:
    widest = Counter(result.swept).most_common(_MOST_SWEEPS)
    rows = [[f"{shapes:,}", words] for words, shapes in widest]
    if others := len(result.swept) - len(widest):
        shapes = sum(result.swept.values()) - sum(shapes for _, shapes in widest)
        rows.append([f"{shapes:,}", f"{others} more, in result.json"])
    return Section("Swept, with every row judged", ["shapes", "layer and ranges"], rows)


def _errors(result: Result) -> Section:
    rows = [
        [name, f"{e.kernel:.1e}", f"{e.quantisation:.1e}" if e.quantisation else "-", str(e.cases)]
        for name, e in sorted(result.errors.items())
    ]
    quantised = any(errors.quantisation for errors in result.errors.values())
    headings = ["stored as", "the kernel's", "quantisation's", "cases"]
    return Section("RMS error on randn inputs", headings, rows if quantised else [])
