"""Keep the watch's own errors away from the server."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kvgate.core.errors import CannotRun, located
from kvgate.watch.messages import Orders


class Guard:
    """Runs the watch's code for one worker. The first error ends the watch, and not the worker."""

    def __init__(self, orders: Orders) -> None:
        self._errors = orders.errors
        self.has_given_up = False

    def run(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        if self.has_given_up:
            return
        try:
            function(*args, **kwargs)
        except CannotRun as error:
            self.give_up(str(error))
        except Exception as error:
            self.give_up(f"the watch met an error in the server: {located(error)}")

    def around(self, function: Callable[..., object]) -> Callable[..., None]:
        return partial(self.run, function)

    def give_up(self, reason: str) -> None:
        self.has_given_up = True
        with suppress(OSError), self._errors.open("a", encoding="utf-8") as file:
            print(" ".join(reason.split()), file=file)
            print(f"kvgate: this worker is no longer watched: {reason}", file=sys.stderr)
