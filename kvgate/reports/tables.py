"""A result's tables, which every format shows alike."""

import re

from kvgate.models.reach import Reach
from kvgate.reports.findings import printable
from kvgate.runner import case_words
from kvgate.runner.result import Result, Section

_MOST_VALUES = 22


def overview(result: Result) -> Section:
    """Return one row for each finding. A result lists the most reachable findings first."""
    has_reach = any(finding.reach for finding in result.findings)
    headings = ["#", "failure", "property", *(["reached by"] if has_reach else []), "layer"]
    rows = []
    for number, finding in enumerate(result.findings, 1):
        row = [str(number), finding.name, finding.case.property]
        if has_reach:
            row.append(_reached_by(finding.reach))
        row.append(case_words.layer(finding.case))
        rows.append([printable(cell) for cell in row])
    return Section("Findings", headings, rows, fails=True)


def _reached_by(reach: Reach | None) -> str:
    if reach is None or (reach.untried and not reach.models):
        return "not settled"
    if not reach.models:
        return "no listed model"
    first, *others = reach.models
    models = f"{first} and {len(others)} more" if others else first
    return f"{models}, conditionally" if reach.needs else models


def sections(result: Result) -> list[Section]:
    tables = (_properties, _coverage, _largest, _errors) if result.profile else ()
    searched = [table(result) for table in tables]
    return [
        Section(s.title, s.headings, [[*map(printable, row)] for row in s.rows], s.fails)
        for s in (*searched, *result.sections)
        if s.rows
    ]


def numeric(section: Section, column: int) -> bool:
    return all(re.fullmatch(r"[-+±\d,.e%x]*", row[column]) for row in section.rows)


def _properties(result: Result) -> Section:
    edges = any(tally.edges for tally in result.properties.values())
    rows = [
        [name, f"{tally.passed:,}", f"{tally.failed:,}", *[str(tally.edges)] * edges]
        for name, tally in result.properties.items()
    ]
    return Section("Properties", ["property", "passed", "failed", *["named edges"] * edges], rows)


def _coverage(result: Result) -> Section:
    rows = []
    for dimension, counts in result.coverage.items():
        values = list(counts)
        if all(value.isdigit() for value in values):
            values = sorted(sorted(values, key=counts.__getitem__)[-_MOST_VALUES:], key=int)
        more = [f"and {len(counts) - len(values)} more"] if len(counts) > len(values) else []
        shown = [f"{value}({counts[value]})" for value in values]
        rows.append([dimension, " ".join(shown + more) or "none"])
    return Section("Covered", ["setting", "values (cases)"], rows)


def _largest(result: Result) -> Section:
    rows = [[what, f"{size:,}"] for what, size in result.largest.items()]
    return Section("Largest judged", ["", ""], rows)


def _errors(result: Result) -> Section:
    rows = [
        [name, f"{e.kernel:.1e}", f"{e.quantisation:.1e}" if e.quantisation else "-", str(e.cases)]
        for name, e in sorted(result.errors.items())
    ]
    quantised = any(errors.quantisation for errors in result.errors.values())
    headings = ["stored as", "the kernel's", "quantisation's", "cases"]
    return Section("RMS error on randn inputs", headings, rows if quantised else [])
