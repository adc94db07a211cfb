"""Check paged-attention and KV-cache kernels against a float64 oracle."""

from kvgate.properties.spec.backend import Backend
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.capabilities import Capabilities, Precision
from kvgate.properties.spec.case import Case
from kvgate.properties.spec.gate import gate
from kvgate.properties.spec.selection import select

__all__ = ["Backend", "Batch", "Capabilities", "Case", "Precision", "gate", "select"]
__version__ = "0.2.0"
