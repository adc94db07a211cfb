"""The targets `vllm/NAME` and `sglang/NAME`, and subclasses of those engines' backend classes.

Each engine is a package here, with `start(source, hint)`, `is_backend(candidate)` and
`backend(class_or_name, source)`. `hint` is text from which to guess the GPU to pose as.
"""

import importlib
import importlib.abc
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kvgate.properties.ops.attention.backend import Backend

ENGINES = ("vllm", "sglang")


def _engine(name: str) -> ModuleType:
    return importlib.import_module(f"kvgate.engines.{name}")


def by_name(target: str, source: str | None) -> Backend | None:
    engine, _, name = target.partition("/")
    if engine not in ENGINES or not re.fullmatch(r"[\w-]+", name):
        return None
    _engine(engine).start(source, name)
    return _engine(engine).backend(name, source)


def by_class(candidate: object, source: str | None) -> Backend | None:
    for engine in ENGINES if isinstance(candidate, type) else ():
        bases = (base.__module__.partition(".")[0] for base in candidate.__mro__)  # type: ignore[attr-defined]
        if engine in bases and _engine(engine).is_backend(candidate):
            return _engine(engine).backend(candidate, source)
    return None


class _EngineImported(BaseException):
    """Not an Exception, so that a plugin's own `except` lets it through."""


class _Watch(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name in ENGINES:
            raise _EngineImported(name)


def importing_plugin(
    do_import: Callable[[], ModuleType], text: str, source: str | None
) -> ModuleType:
    """Import a module with this source text. If it imports an engine, start that one first.

    A module that imports kvgate has a target of its own, and gets the engine as it is.
    """
    if re.search(r"^\s*(import|from) kvgate\b", text, re.MULTILINE):
        return do_import()
    sys.meta_path.insert(0, watch := _Watch())
    try:
        return do_import()
    except _EngineImported as imported:
        engine = str(imported)
    finally:
        sys.meta_path.remove(watch)
    _engine(engine).start(source, text)
    return do_import()
