"""Check paged-attention and KV-cache kernels against a float64 oracle."""

import importlib
from typing import TYPE_CHECKING, Any

from kvgate.core.errors import Mismatch
from kvgate.core.precision import Precision
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.gate import gate
from kvgate.properties.registry import FOLDERS
from kvgate.properties.spec.backend import select
from kvgate.reference.formats import RowFormat

if TYPE_CHECKING:
    from kvgate import strategies
    from kvgate.testing.cases import check_case
    from kvgate.testing.tensors import assert_close, capture

__all__ = [
    "Backend",
    "Batch",
    "Capabilities",
    "Case",
    "Mismatch",
    "Precision",
    "RowFormat",
    "assert_close",
    "capture",
    "check_case",
    "gate",
    "select",
    "strategies",
]
__version__ = "0.3.0"

# These need torch, so each is imported when it is first used.
_LAZY = {
    "check_case": "kvgate.testing.cases",
    "assert_close": "kvgate.testing.tensors",
    "capture": "kvgate.testing.tensors",
}


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module("kvgate.strategies")
    if name in FOLDERS:  # An operation's folder exports its case, batch and capabilities.
        return importlib.import_module(f"kvgate.properties.ops.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'kvgate' has no attribute {name!r}")
