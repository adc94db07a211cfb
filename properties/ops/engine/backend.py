"""The interface between the gate and a whole engine."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kvgate.core.sizes import Sizes
from kvgate.properties.spec.backend import BaseBackend, placeholder
from kvgate.properties.spec.capabilities import BaseCapabilities

from ..attention.capabilities import Capabilities as AttentionCapabilities
from .case import Case
from .parts import Layer, fit_two_pools

if TYPE_CHECKING:
    from .model import IdealModel, Step


@dataclass(frozen=True, kw_only=True)
class Capabilities(BaseCapabilities):
    CASE = Case
    ASSUMPTIONS = ()
    ROUNDINGS = AttentionCapabilities.ROUNDINGS

    kv_dtypes: Collection[str] = ("auto",)
    page_sizes: Sizes = None
    layers: tuple[Layer, ...] = ()  # If there are any, every drawn case has these layers.

    # The traces that the engine can be given.
    sessions: bool = True  # It takes a session's next turn in the way that `resumes` describes.
    graph_modes: Collection[str] = ("decodes", "all")  # the values of a case's `cuda_graphs`
    whole_page_chunks: bool = False  # Its limits on the tokens of a step must be whole pages.
    two_pools: bool = False  # It has one pool for all full layers, and one for all windowed ones.
    room_after_prompt: int = 1  # The model's length must exceed each prompt by this much.

    # What it takes for an event to happen.
    admits_with_headroom: bool = False  # It admits a request only if pages are left to grow into.
    frees_behind_windows: Literal["always", "beside full layers", "never"] = "always"

    # The work that the engine may waste.
    late_aborts: bool = False  # An aborted request ends only when its next result is read.
    drafts_past_the_end: bool = False  # Drafts are not cut short at the model's length.

    def _further_reasons(self, case: Case) -> Iterator[str]:
        if not self.sessions and any(plan.resumes for plan in case.plans):
            yield "sessions of several turns are not declared"
        if case.cuda_graphs and case.cuda_graphs not in self.graph_modes:
            yield f"cuda_graphs {case.cuda_graphs} is not declared"
        for name in ("step_tokens", "chunk_tokens"):
            if self.whole_page_chunks and (getattr(case, name) or 0) % case.page_size:
                yield f"the engine takes only whole pages as {name}"
        if self.two_pools and not fit_two_pools(case.layers):
            yield "the engine takes only one shape of full layer and one of windowed layer"
        if case.room_after_prompt < self.room_after_prompt:
            yield f"the model's length must exceed each prompt by {self.room_after_prompt} tokens"


@dataclass(frozen=True)
class Workload:
    case: Case  # It has the engine's settings.
    model: "IdealModel"  # It has the layers and the requests.


class Backend(BaseBackend):
    capabilities: Capabilities = Capabilities()

    @placeholder
    def serve(self, workload: Workload) -> Iterator["Step"]:
        """Start an engine, and yield each of its steps until it has served every request."""
        raise NotImplementedError

    def program(self, workload: Workload) -> str | None:
        """Return source that sets `steps` to what `serve` would yield for the ideal `model`."""
        return None
