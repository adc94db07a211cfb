"""Hypothesis strategies for cases. Whatever they draw is valid, and within the capabilities.

They draw shapes and settings, never tensor elements, and shrink toward the simplest of each.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from hypothesis import strategies as st

import kvgate.testing.cases  # noqa: F401  Loaded now, so that no test's deadline pays for it.
from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.core.errors import unknown
from kvgate.properties.checks.registry import PROPERTIES
from kvgate.properties.ops.attention import sizes
from kvgate.properties.ops.attention.backend import mismatch, why_not, why_not_declared
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.gate import gated
from kvgate.properties.ops.attention.strategies import drawing, serving, serving_sizes
from kvgate.properties.search.required import first_case, never_judged

__all__ = ["cases", "hazards", "head_sizes", "layers", "lengths", "page_sizes", "steps"]

Declaration = Any  # capabilities, or what has them: a backend, its class or a gated function
_ONLY_BY_NAME = ("addressing", "serving_sizes")
_EFFORT = 40  # about how many loop iterations an interpreted kernel takes for a drawn step


def cases(
    capabilities: Declaration, *, properties: Collection[str] | None = None, **narrowed: Any
) -> st.SearchStrategy[Case]:
    """Whole cases for `kvgate.check_case`: a layer, and then a step for it.

    The keywords replace fields of the capabilities, as in `page_sizes=[544]` or
    `requires={"window"}`. By default every property that applies is drawn but `addressing`, whose
    faults bring the process down, and the slow `serving_sizes`. Given a backend, those that it has
    no method for are left out.
    """
    c, names = _narrowed(capabilities, narrowed), _properties(capabilities, properties)
    _refuse_what_would_not_be_judged(capabilities)
    simplest = {name: first_case(c, name) for name in names if not why_not_declared(c, name)}
    fallbacks = {name: drawing.layer_of(case) for name, case in simplest.items() if case}
    if not fallbacks or (properties is not None and len(fallbacks) < len(set(names))):
        missing = [name for name in names if name not in fallbacks]
        raise ValueError(f"these capabilities have no case of {', '.join(missing)}")

    @st.composite
    def drawn(draw: st.DrawFn) -> Case:
        layer = draw(layers(c))
        suited = [name for name in fallbacks if PROPERTIES[name].suits(layer)]
        # An operation that few layers suit must not depend on luck to be drawn at all.
        options = [name for name in fallbacks if name in suited or name in vocabulary.OPERATIONS]
        name = draw(st.sampled_from(drawing.weighted(options or fallbacks)))
        return draw(steps(layer if name in suited else fallbacks[name], c, property=name))

    return drawn()


def _refuse_what_would_not_be_judged(declaration: Declaration) -> None:
    """Raise a ValueError if the declaration itself, before any narrowing, leaves something out."""
    c, backend = _narrowed(declaration, {}), gated(declaration) or declaration
    problem = None if isinstance(backend, Capabilities | str) else mismatch(backend)
    names = (name for name in _properties(declaration, None) if not why_not_declared(c, name))
    if problem := problem or never_judged(c, tuple(names)):
        raise ValueError(problem)


def layers(capabilities: Declaration, **narrowed: Any) -> st.SearchStrategy[Case]:
    """What a kernel is compiled for: its type, dtypes, sizes and features, with one token."""
    c = _narrowed(capabilities, narrowed)
    return st.composite(lambda draw: drawing.layer(_choices(draw), c))()


def steps(
    layer: Case, capabilities: Declaration, *, property: str = "visibility"
) -> st.SearchStrategy[Case]:
    """Cases of one property for one layer: its lengths, numbers, scales and hazards."""
    c, (name,) = _narrowed(capabilities, {}), _properties(capabilities, [property])
    if reason := layer.contradiction() or next(iter(c.reasons_against(layer)), None):
        raise ValueError(f"the layer does not fit the capabilities: {reason}")
    if why_not_declared(c, name) or not PROPERTIES[name].suits(layer):
        raise ValueError(f"the property {name} does not apply to this layer")
    if name == "life_cycle":
        return st.composite(lambda draw: serving.life_cycle(_choices(draw), layer, c))()
    if name == "serving_sizes":
        return st.composite(lambda draw: serving_sizes.small_step(_choices(draw), layer, c))()
    return st.composite(lambda draw: drawing.step(_choices(draw), layer, c, name, _EFFORT))()


def lengths(layer: Case, capabilities: Declaration) -> st.SearchStrategy[drawing.Seqs]:
    """Values for `Case.seqs`, mostly next to the edge of a page, a tile or the window."""
    c = _narrowed(capabilities, {})
    return st.composite(lambda draw: drawing.lengths(_choices(draw), layer, c))()


def hazards(case: Case, capabilities: Declaration) -> st.SearchStrategy[tuple[str, ...]]:
    """Values for `Case.hazards` that apply to this case, and that are not assumed away."""
    c = _narrowed(capabilities, {})
    kinds = st.sampled_from([None, "nan"])
    return st.composite(lambda draw: drawing.hazards(_choices(draw), case, c, draw(kinds)))()


def page_sizes(capabilities: Declaration) -> st.SearchStrategy[int]:
    """The declared page sizes that are known to matter, such as 1, 16, 544 and 1024."""
    return st.sampled_from(sizes.page_sizes(_narrowed(capabilities, {})))


def head_sizes(capabilities: Declaration) -> st.SearchStrategy[int]:
    """The declared head sizes that are known to matter, such as 40, 96 and 256."""
    return st.sampled_from(sizes.head_sizes(_narrowed(capabilities, {})))


def _choices(draw: st.DrawFn) -> Choices:
    return Choices(lambda low, high: draw(st.integers(low, high)))


def _narrowed(declaration: Declaration, changes: dict[str, Any]) -> Capabilities:
    c = getattr(gated(declaration) or declaration, "capabilities", declaration)
    if not isinstance(c, Capabilities):
        raise TypeError(f"expected kvgate.Capabilities or a kvgate.Backend, not {declaration!r}")
    c = dataclasses.replace(c, **changes) if changes else c
    if not drawing.simplest_layers(c):
        raise ValueError("these capabilities contradict each other, and allow no case")
    return c


def _properties(declaration: Declaration, given: Collection[str] | None) -> list[str]:
    if given is None:
        names = [name for name in vocabulary.PROPERTIES if name not in _ONLY_BY_NAME]
        backend = gated(declaration) or declaration
        if isinstance(backend, Capabilities | str):
            return names
        return [name for name in names if not why_not(backend, name)]
    names = [given] if isinstance(given, str) else list(given)
    for name in set(names) - vocabulary.PROPERTIES.keys():
        raise ValueError(unknown("property", name, vocabulary.PROPERTIES))
    return names
