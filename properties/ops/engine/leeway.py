"""How far an engine may run a request past its end, given what the engine declares."""

from typing import NamedTuple

from .backend import Capabilities
from .case import Case


class Leeway(NamedTuple):
    runs_after_abort: int  # the steps in which the model may still run for an aborted request
    length: int  # Every position must be less than this.


def leeway(case: Case, c: Capabilities) -> Leeway:
    # An asynchronous engine launches one more step before it reads the result of a step.
    unread_steps = 2 if case.async_scheduling else 1
    overhang = unread_steps * case.drafts if c.drafts_past_the_end else 0
    return Leeway(unread_steps if c.late_aborts else 0, case.model_length + overhang)
