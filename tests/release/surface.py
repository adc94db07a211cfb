"""The public surface as plain data, so that it can be compared with a release's."""

import dataclasses
import inspect
from pkgutil import resolve_name

import click
import msgspec

import kvgate
import kvgate.plugin
from kvgate.cli import main


def parameters(name):
    """Return each parameter's name, kind, and default as text."""
    found = resolve_name(name)
    if isinstance(found, property):
        return []
    return [
        [each.name, each.kind.name, _default(each.default)]
        for each in inspect.signature(found).parameters.values()
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    if dataclasses.is_dataclass(value) or isinstance(value, msgspec.Struct):
        return type(value).__name__
    return repr(value)


def commands():
    """Return each command's defaults, under every spelling of each option."""
    found = {}
    for name, command in main.commands.items():
        found[name] = {}
        for parameter in command.params:
            default = parameter.to_info_dict()["default"]
            if isinstance(parameter, click.Option):
                found[name] |= dict.fromkeys(parameter.opts, default)
            else:
                found[name][f"argument {parameter.name}"] = default
    return found


def pytest_options():
    names = []

    class Parser:
        def getgroup(self, name):
            return self

        def addoption(self, name, **_):
            names.append(name)

    kvgate.plugin.pytest_addoption(Parser())
    return names
