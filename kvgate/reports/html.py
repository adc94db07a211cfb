"""A result as one HTML page, which runs no script and fetches nothing."""

from itertools import groupby

from kvgate.core.verdict import Picture
from kvgate.reports import findings, tables
from kvgate.runner.result import Result

# The CSS class for an error that is more than this many times its limit.
_SHADES = {100: "wrong3", 10: "wrong2", 1: "wrong1", 0.5: "close"}


def render(result: Result) -> str:
    import jinja2

    loader = jinja2.PackageLoader("kvgate.reports")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        result=result, findings=findings, tables=tables, shade=_shade, spans=_spans
    )


def _shade(excess: float) -> str:
    return next((shade for least, shade in _SHADES.items() if excess > least), "fine")


def _spans(picture: Picture) -> list[list[tuple[str, int]]]:
    """Return the rows of labels above a picture. Each label has the number of tokens under it."""
    sequences = groupby(seq for seq, _ in picture.tokens)
    rows = [[(f"seq {seq}", len(list(tokens))) for seq, tokens in sequences]]
    if picture.page_size:
        pages = groupby((seq, position // picture.page_size) for seq, position in picture.tokens)
        rows.append([(f"page {page}", len(list(tokens))) for (_, page), tokens in pages])
    return rows
