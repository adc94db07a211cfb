"""The list of operations, and how to find what each one's folder defines.

A folder's `case.py` loads no torch, so the process that directs a run can import all of them. Its
`operation.py` is imported only where kernels are called: see `operations`.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvgate.properties.spec.case import BaseCase

# The folders of `ops/`. The first property of the first folder is the default of a case.
FOLDERS = (
    "attention",
    "cache_write",
    "page_copy",
    "merge",
    "indexer",
    "compress",
    "causal_conv",
    "engine",
)


def classes_in(folder: str, module_name: str, marker: str) -> list[Any]:
    """Return the classes of one of a folder's modules that set the class attribute `marker`."""
    module = importlib.import_module(f"kvgate.properties.ops.{folder}.{module_name}")
    classes = (value for value in vars(module).values() if isinstance(value, type))
    return [each for each in classes if each.__module__ == module.__name__ and marker in vars(each)]


@cache
def case_types() -> dict[str, type[BaseCase]]:
    """Return the class of each property's cases, by the property's name."""
    classes = (each for folder in FOLDERS for each in classes_in(folder, "case", "PROPERTIES"))
    return {name: each for each in classes for name in each.PROPERTIES}


def claims() -> dict[str, str]:
    """Return what each property claims, by the property's name."""
    return {name: each.PROPERTIES[name] for name, each in case_types().items()}


def default_property() -> str:
    return next(iter(case_types()))


def properties_of(case_type: type[BaseCase]) -> list[str]:
    """Return the properties whose cases are of this class, or of one that extends it."""
    return [name for name, each in case_types().items() if issubclass(each, case_type)]
