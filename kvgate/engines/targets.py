"""The targets `vllm/NAME` and `sglang/NAME`, and subclasses of those engines' backend classes.

Each engine has a package here, which has `start(source, hint)` and `backend(class_or_name)`.
"""

import dis
import importlib
import importlib.abc
import re
import shlex
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.spec.backend import BaseBackend

ENGINES = ("vllm", "sglang")


def _started(engine: str, source: str | None, hint: str) -> ModuleType:
    package = importlib.import_module(f"kvgate.engines.{engine}")
    package.start(source, hint)
    return package


def by_name(target: str, source: str | None) -> Backend | None:
    """Return the target for a name such as `vllm/TRITON_ATTN`, or None for any other name."""
    engine, _, name = target.partition("/")
    if engine not in ENGINES or not re.fullmatch(r"[\w-]+", name):
        return None
    return _started(engine, source, name).backend(name)


def whole_engine(target: str, source: str | None) -> BaseBackend:
    """Return a target such as `vllm/engine`, with the flags that follow that name."""
    name, *flags = shlex.split(target)
    return _started(name.lower().partition("/")[0], source, target).whole_engine(flags)


def by_class(candidate: Any, source: str | None) -> Backend | None:
    """Return the target for a subclass of an engine's `AttentionBackend`, or else None."""
    for base in getattr(candidate, "__mro__", ())[1:]:
        engine = base.__module__.partition(".")[0]
        if engine in ENGINES and base.__name__ == "AttentionBackend":
            return _started(engine, source, candidate.__name__).backend(candidate)
    return None


def importing_plugin(
    do_import: Callable[[], ModuleType], name: str, source: str | None
) -> ModuleType:
    """Import a user's module. If it imports an engine, start the engine and import it again."""
    sys.meta_path.insert(0, watch := _EngineWatch())
    try:
        return do_import()
    except _EngineImported as stopped:
        engine, imported = stopped.args
    finally:
        sys.meta_path.remove(watch)
    _started(engine, source, " ".join([name, *imported]))
    return do_import()


class _EngineImported(BaseException):
    """This is not an Exception, so that a plugin's own `except` lets it through."""


class _EngineWatch(importlib.abc.MetaPathFinder):
    """An import hook that stops a plugin at its first import of an engine.

    A module that imports kvgate defines a target of its own, and gets the engine as it is.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name in ENGINES:
            imported = _imports_of_running_modules()
            if not any(each.partition(".")[0] == "kvgate" for each in imported):
                raise _EngineImported(name, imported)


def _imports_of_running_modules() -> list[str]:
    """Return the names that are imported by the modules which `importing_plugin` is running."""
    names = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is importing_plugin.__code__:
            break
        if frame.f_code.co_name == "<module>":
            steps = dis.get_instructions(frame.f_code)
            names += [x.argval for x in steps if x.opname in ("IMPORT_NAME", "IMPORT_FROM")]
    return names
