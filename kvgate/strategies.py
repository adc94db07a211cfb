"""Hypothesis strategies for cases. Whatever they draw is valid, and within the capabilities.

They draw shapes and settings, never tensor elements, and shrink toward the simplest of each.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from hypothesis import strategies as st

import kvgate.testing.cases  # noqa: F401  Loaded now, so that no test's deadline pays for it.
from kvgate.core.choices import Choices
from kvgate.core.errors import unknown
from kvgate.properties import operations, registry
from kvgate.properties.operations import mismatch, why_not, why_not_declared
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.gate import gated
from kvgate.properties.search import steps as drawn_steps
from kvgate.properties.search.examples import example
from kvgate.properties.search.required import first_case, never_judged
from kvgate.properties.spec.capabilities import BaseCapabilities
from kvgate.properties.spec.case import Seqs
from kvgate.runner.workers.server import choose_device

__all__ = ["cases", "hazards", "head_sizes", "layers", "lengths", "page_sizes", "steps"]

T = TypeVar("T")
Declaration = Any  # capabilities, or what has them: a backend, its class or a gated function
_EFFORT = 40  # about how many loop iterations an interpreted kernel takes for a drawn step


def cases(
    capabilities: Declaration,
    *,
    properties: Collection[str] | None = None,
    device: str = "auto",
    **narrowed: Any,
) -> st.SearchStrategy[Case]:
    """Draw whole cases for `kvgate.check_case`: steps, edge cases, serving sizes and sweeps.

    The cases are as large as `device` can afford. The other keywords replace fields of the
    capabilities, as in `page_sizes=[544]` or `requires={"window"}`. By default every property that
    applies is drawn but `addressing`, whose faults bring the process down. Given a backend, the
    properties that it has no method for are left out.
    """
    c, names = _narrowed(capabilities, narrowed), _properties(capabilities, properties)
    _refuse_what_would_not_be_judged(capabilities)
    simplest = {name: first_case(c, name) for name in names if not why_not_declared(c, name)}
    fallbacks = {name: case.without_step() for name, case in simplest.items() if case}
    if not fallbacks or (properties is not None and len(fallbacks) < len(set(names))):
        missing = [name for name in names if name not in fallbacks]
        raise ValueError(f"these capabilities have no case of {', '.join(missing)}")
    gpu = choose_device(str(device), worker=None) != "cpu"
    return _Drawn(lambda choices: example(choices, c, fallbacks, gpu))


def _refuse_what_would_not_be_judged(declaration: Declaration) -> None:
    """Raise a ValueError if the declaration itself, before any narrowing, leaves something out."""
    c, backend = _narrowed(declaration, {}), gated(declaration) or declaration
    problem = None if isinstance(backend, BaseCapabilities | str) else mismatch(backend)
    names = (name for name in _properties(declaration, None) if not why_not_declared(c, name))
    if problem := problem or never_judged(c, tuple(names)):
        raise ValueError(problem)


def layers(capabilities: Declaration, **narrowed: Any) -> st.SearchStrategy[Case]:
    """Draw a layer: the type, dtypes, sizes and features that a kernel is compiled for."""
    c = _narrowed(capabilities, narrowed)
    return _Drawn(lambda choices: operations.drawing_for(c).layer(choices, c))


def steps(
    layer: Case, capabilities: Declaration, *, property: str = "visibility"
) -> st.SearchStrategy[Case]:
    """Draw a case of one property for one layer: its lengths, numbers, scales and hazards."""
    c, (name,) = _narrowed(capabilities, {}), _properties(capabilities, [property])
    if reason := layer.contradiction() or next(iter(c.reasons_against(layer)), None):
        raise ValueError(f"the layer does not fit the capabilities: {reason}")
    if why_not_declared(c, name) or not operations.property_named(name).suits(layer):
        raise ValueError(f"the property {name} does not apply to this layer")
    step = operations.drawing_for(c).step
    return _Drawn(lambda choices: step(choices, layer, c, name, _EFFORT))


def lengths(layer: Case, capabilities: Declaration) -> st.SearchStrategy[Seqs]:
    """Draw values for `Case.seqs`, mostly next to the edge of a page, a tile or the window."""
    c = _narrowed(capabilities, {})
    return _Drawn(lambda choices: drawn_steps.lengths(choices, layer, c))


def hazards(case: Case, capabilities: Declaration) -> st.SearchStrategy[tuple[str, ...]]:
    """Draw values for `Case.hazards` that apply to this case, and that are not assumed away."""
    c = _narrowed(capabilities, {})
    plain = case.but(hazards=())
    return _Drawn(
        lambda choices: drawn_steps.hazards(choices, plain, c, choices.pick([None, "nan"]))
    )


def page_sizes(capabilities: Declaration) -> st.SearchStrategy[int]:
    """Draw the declared page sizes that are known to matter, such as 1, 16, 544 and 1024."""
    return st.sampled_from(_narrowed(capabilities, {}).values("page_size"))


def head_sizes(capabilities: Declaration) -> st.SearchStrategy[int]:
    """Draw the declared head sizes that are known to matter, such as 40, 96 and 256."""
    return st.sampled_from(_narrowed(capabilities, {}).values("head_size"))


class _Drawn(st.SearchStrategy[T]):
    """Calls a function with choices that Hypothesis makes, records and shrinks.

    The choices are not drawn through `st.integers`. Hypothesis would take them all for values of
    one kind, and spend five examples in six on copying one choice over another.
    """

    def __init__(self, function: Callable[[Choices], T]) -> None:
        super().__init__()
        self._function = function

    def do_draw(self, data: Any) -> T:
        return self._function(Choices(data.draw_integer))

    def __repr__(self) -> str:
        return f"kvgate.strategies.{self._function.__qualname__.partition('.')[0]}(...)"


def _narrowed(declaration: Declaration, changes: dict[str, Any]) -> BaseCapabilities:
    c = getattr(gated(declaration) or declaration, "capabilities", declaration)
    if not isinstance(c, BaseCapabilities):
        raise TypeError(f"expected kvgate.Capabilities or a kvgate.Backend, not {declaration!r}")
    c = dataclasses.replace(c, **changes) if changes else c
    if not drawn_steps.simplest_layers(c):
        raise ValueError("these capabilities contradict each other, and allow no case")
    return c


def _properties(declaration: Declaration, given: Collection[str] | None) -> list[str]:
    if given is None:
        names = [x for x in registry.case_types() if not operations.property_named(x).only_by_name]
        backend = gated(declaration) or declaration
        if isinstance(backend, BaseCapabilities | str):
            return names
        return [name for name in names if not why_not(backend, name)]
    names = [given] if isinstance(given, str) else list(given)
    for name in set(names) - registry.case_types().keys():
        raise ValueError(unknown("property", name, registry.case_types()))
    return names
