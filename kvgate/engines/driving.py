"""What the targets for whole engines share: a quick start, and telling whose error one is."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest import mock

from kvgate.core.errors import CannotRun, described
from kvgate.engines.blanks import refusing_missing_libraries
from kvgate.engines.engine import Engine
from kvgate.properties.ops.engine.model import Step


@contextmanager
def without_collecting() -> Iterator[None]:
    """Keep an engine from collecting garbage, which would take most of a tiny engine's start."""
    with mock.patch.object(gc, "collect", lambda *_, **__: 0), mock.patch.object(gc, "freeze"):
        yield


@contextmanager
def refusing_what_cannot_be_driven(engine: Engine) -> Iterator[None]:
    """Raise CannotRun if the engine lacks a library here, or if the driver cannot follow it."""
    try:
        with refusing_missing_libraries():
            yield
    except (AttributeError, ImportError, NotImplementedError, TypeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__package__") == f"{__package__}.{engine.package}.whole":
            reason = f"{described(error)}; {engine.written_for}"
            raise CannotRun(f"cannot drive the engine of {engine.label}: {reason}") from None
        raise


def each_within(
    context: Callable[[], AbstractContextManager[None]], steps: Iterator[Step]
) -> Iterator[Step]:
    """Yield the steps. Each one runs inside the context, and is judged outside it."""
    while True:
        with context():
            if (step := next(steps, None)) is None:
                return
        yield step
