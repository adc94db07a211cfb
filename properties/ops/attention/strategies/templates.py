"""An edge case before it is fitted to a backend: the fields of a case, and three more keys.

feature: the names of features that it must have. only: capabilities that narrow how those are
drawn. exactly: the page size may not bend.
"""

from typing import Any

Template = dict[str, Any]


def template(
    property: str, inputs: str, seqs: list[tuple[int, int]], *hazards: str, **layer: Any
) -> Template:
    return {"property": property, "inputs": inputs, "seqs": seqs, "hazards": hazards, **layer}


def census(seqs: list[tuple[int, int]], *hazards: str, **layer: Any) -> Template:
    return template("visibility", "census", seqs, *hazards, **layer)
