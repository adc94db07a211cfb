"""Refuse a shared option in a command that has no use for it.

A value from the settings may be meant for another command, so only the command line is refused.
"""

import click
from click.core import ParameterSource

from kvgate.core.errors import CannotRun


def was_typed(parameter: str) -> bool:
    """Return whether a value came from the command line, not from the settings or a default."""
    source = click.get_current_context().get_parameter_source(parameter)
    return source == ParameterSource.COMMANDLINE


def refuse_given(option: str, reason: str) -> None:
    if was_typed(option):
        raise CannotRun(f"--{option} does not apply: {reason}")


def refuse_gpu(device: str, command: str) -> None:
    if device not in ("auto", "cpu"):
        refuse_given("device", f"{command} runs on the CPU alone")
