"""Check paged-attention and KV-cache kernels against a float64 oracle."""

from kvgate.core.backend import Backend
from kvgate.core.batch import Batch
from kvgate.core.capabilities import Capabilities, Precision
from kvgate.core.case import Case
from kvgate.core.gate import gate
from kvgate.core.selection import select

__all__ = ["Backend", "Batch", "Capabilities", "Case", "Precision", "gate", "select"]
__version__ = "0.2.0"
