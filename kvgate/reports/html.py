"""A result as one page, with no script and nothing to fetch."""

import math
from functools import cache
from typing import Any, NamedTuple

from kvgate.core.verdict import Picture
from kvgate.reports import findings, tables
from kvgate.runner import case_words
from kvgate.runner.result import Result

_LEFT, _TOP, _WIDTH = 58, 40, 880  # pixels
_CHARACTER = 6.5


class _Cell(NamedTuple):
    x: int
    y: int
    shade: str
    tip: str


class _Mark(NamedTuple):
    x: int
    kind: str  # "sequence" or "page"
    label: str


def _shade(excess: float) -> str:
    if excess <= 1:
        return "fine" if excess < 0.5 else "close"
    return f"wrong{min(3, 1 + int(math.log10(excess)))}"


def _drawing(picture: Picture) -> dict[str, Any]:
    wide = max(8, min(30, _WIDTH // max(1, len(picture.tokens))))
    tall = max(8, min(22, 200 // max(1, len(picture.heads))))
    cells, marks, ticks = [], [], []
    free = {"sequence": 0.0, "page": 0.0, "tick": 0.0}

    def fitted(kind: str, x: int, label: str) -> str:
        """Labels that would overlap are left out."""
        if x < free[kind]:
            return ""
        free[kind] = x + _CHARACTER * (len(label) + 1)
        return label

    for column, (seq, position) in enumerate(picture.tokens):
        x = _LEFT + column * wide
        if not column or seq != picture.tokens[column - 1][0]:
            marks.append(_Mark(x, "sequence", fitted("sequence", x, f"seq {seq}")))
        if picture.page_size and position % picture.page_size == 0:
            marks.append(
                _Mark(x, "page", fitted("page", x, f"page {position // picture.page_size}"))
            )
        if label := fitted("tick", x, str(position)):
            ticks.append((x + wide / 2, label))
        for row, (head, excess) in enumerate(
            zip(picture.heads, picture.excess[column], strict=True)
        ):
            tip = f"sequence {seq}, position {position}, head {head}: {excess:.3g} of the limit"
            cells.append(_Cell(x, _TOP + row * tall, _shade(excess), tip))
    heads = [(_TOP + (row + 0.5) * tall, head) for row, head in enumerate(picture.heads)]
    return {
        "cells": cells,
        "marks": marks,
        "ticks": ticks,
        "heads": heads[:: math.ceil(12 / tall)],
        "cell": (wide - 1, tall - 1),
        "left": _LEFT,
        "bottom": _TOP + len(picture.heads) * tall,
        "width": max(260, _LEFT + len(picture.tokens) * wide + 60),
    }


@cache
def _template() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("kvgate.reports")
    return jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    ).get_template("report.html")


def render(result: Result) -> str:
    failures = [
        {
            "lines": findings.lines(result, finding),
            "cause": finding.name,
            "drawing": _drawing(finding.picture) if finding.picture else None,
            "shows": case_words.step(finding.case),
            "script": finding.script,
        }
        for finding in result.findings
    ]
    return _template().render(
        result=result,
        verdict=findings.verdict(result),
        overview=tables.overview(result),
        failures=failures,
        sections=sorted(tables.sections(result), key=lambda section: not section.fails),
        numeric=tables.numeric,
        notes=findings.limits(result),
    )
