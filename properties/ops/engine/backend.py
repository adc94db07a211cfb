"""The interface between the gate and a whole engine."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvgate.core.sizes import Sizes
from kvgate.properties.spec.backend import BaseBackend, placeholder
from kvgate.properties.spec.capabilities import BaseCapabilities

from ..attention.capabilities import Capabilities as AttentionCapabilities
from .case import Case
from .parts import Layer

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
