"""The causal convolution of hybrid models, over a pool of states that it updates in place."""

from .backend import Backend, Batch, Capabilities
from .case import Case

__all__ = ["Backend", "Batch", "Capabilities", "Case"]
