"""The interface between the gate and a kernel of the causal convolution."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvgate.core.sizes import Sizes
from kvgate.properties.spec.backend import BaseBackend, placeholder
from kvgate.properties.spec.capabilities import BaseCapabilities

from .case import Case

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Capabilities(BaseCapabilities):
    """What a convolution kernel supports. Its features are "bias", "silu" and "fp32_weights"."""

    CASE = Case
    ASSUMPTIONS = (*BaseCapabilities.ASSUMPTIONS, "dense_indices", "unused_slot_zero")
    ROUNDINGS = ("operands",)

    dims: Sizes = None  # the numbers of channels
    widths: Sizes = None
    state_layouts: Collection[str] = ("ds", "sd")
    pad_slots: Collection[str] = ("minus_one",)  # or "zero", which is vLLM's null block


@dataclass(kw_only=True, eq=False)
class Batch:
    """The arguments of one call. A kernel may change only its sequences' slots of `conv_state`."""

    x: "Tensor"  # [tokens, dim]: each sequence's new tokens in turn
    weight: "Tensor"  # [dim, width]: the last column multiplies the newest input
    bias: "Tensor | None" = None  # [dim]
    silu: bool
    conv_state: "Tensor"  # [slots, dim, width - 1], the oldest input first; see its strides
    state_indices: "Tensor"  # int32 [sequences]: each sequence's slot
    pad_slot_id: int = -1  # A sequence with this slot is padding, and must be skipped.
    # Only a prefill has these two.
    query_start_loc: "Tensor | None" = None  # int32 [sequences + 1]: where each starts in x
    has_initial_state: "Tensor | None" = None  # bool [sequences]; if false, the slot is garbage


class Backend(BaseBackend):
    """A convolution under test. Subclass this, and define one of the two methods or both.

    Each method returns the output, with the shape and the dtype of `batch.x`, and leaves each
    sequence's last inputs in its slot. The output's padding rows may hold anything.
    """

    capabilities: Capabilities = Capabilities()

    @placeholder
    def conv_prefill(self, batch: Batch) -> "Tensor":
        """Convolve sequences of any length, each from its slot or else from zeros."""
        raise NotImplementedError

    @placeholder
    def conv_decode(self, batch: Batch) -> "Tensor":
        """Convolve one token of each sequence, always from its slot."""
        raise NotImplementedError
