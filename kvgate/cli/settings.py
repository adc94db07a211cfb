"""Defaults for the options, from [tool.kvgate] in the nearest pyproject.toml.

A key at the top serves every command that has such an option; [tool.kvgate.fuzz] serves one.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from kvgate.adapters import registry
from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown

Commands = Mapping[str, click.Command]
_TARGETS = ("target", "declarer")  # the names of the commands' TARGET argument


def defaults(commands: Commands, folder: Path | None = None) -> dict[str, dict[str, Any]]:
    folder = (folder or Path.cwd()).absolute()
    files = (each / "pyproject.toml" for each in (folder, *folder.parents))
    path = next((file for file in files if file.is_file()), None)
    return load(path, commands) if path else {name: {} for name in commands}


def load(path: Path, commands: Commands) -> dict[str, dict[str, Any]]:
    text = jsonfile.text_of(path, mebibytes=4)
    try:
        tool = tomllib.loads(text).get("tool") if "kvgate" in text else None
        table = tool.get("kvgate", {}) if isinstance(tool, dict) else {}
        if not isinstance(table, dict):
            raise ValueError("tool.kvgate must be a table")
        return _by_command(table, commands, path.parent)
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path}: {jsonfile.one_line(error)}") from None


def _keys(command: click.Command) -> dict[str, click.Parameter]:
    """A setting is called what its option is, less the dashes."""
    keys = {
        name.lstrip("-").replace("-", "_"): parameter
        for parameter in command.params
        for name in parameter.opts
        if name.startswith("--")
    }
    for parameter in command.params:
        if parameter.name in _TARGETS:
            keys["target"] = parameter
    return keys


def _by_command(table: dict[str, Any], commands: Commands, root: Path) -> dict[str, dict[str, Any]]:
    own = {name: x for name, x in table.items() if isinstance(x, dict)}
    shared = {name: x for name, x in table.items() if name not in own}
    for name in own.keys() - commands.keys():
        raise ValueError(f"tool.kvgate: {unknown('command', name, commands)}")
    every = {key for command in commands.values() for key in _keys(command)}
    result: dict[str, dict[str, Any]] = {name: {} for name in commands}
    for name, command in commands.items():
        keys = _keys(command)
        scopes = [
            ("tool.kvgate", shared, every),
            (f"tool.kvgate.{name}", own.get(name, {}), {*keys}),
        ]
        for where, given, known in scopes:
            for key, written in _spellings(where, given, known).items():
                if key in keys:
                    try:
                        value = _value(command, keys[key], given[written], root)
                    except click.BadParameter as error:
                        raise ValueError(f"{where}.{written}: {error.message}") from None
                    result[name][str(keys[key].name)] = value
    return result


def _spellings(where: str, given: dict[str, Any], known: set[str]) -> dict[str, str]:
    """Returns how each setting of a table is written there, as `fail-fast` for `fail_fast`."""
    spellings: dict[str, str] = {}
    for written in given:
        key = written.lower().replace("-", "_")
        if key not in known:
            raise ValueError(f"{where}: {unknown('setting', written, known)}")
        if key in spellings:
            raise ValueError(f"{where}: {spellings[key]} and {written} are one setting: keep one")
        spellings[key] = written
    return spellings


def _is_path(parameter: click.Parameter, text: str, root: Path) -> bool:
    """Whether a value starts with the name of a file or a folder."""
    if parameter.name in _TARGETS:
        return registry.is_file(text) or text.rpartition(":")[0].endswith(".py")
    if parameter.name == "model":  # anything else is a name on Hugging Face
        return text.endswith(".json") or (root / text).exists()
    return isinstance(parameter.type, click.Path)


def _value(command: click.Command, parameter: click.Parameter, value: Any, root: Path) -> Any:
    """Checked now, so that an error can name its field. Paths start from the file's folder."""
    many = parameter.multiple and isinstance(value, list)
    context, values = click.Context(command), []
    for each in value if many else [value]:
        if not isinstance(each, str | int | float) or each != each or "\0" in str(each):
            raise click.BadParameter(f"{each!r} is not a string, a number or a boolean")
        text = str(each)
        if root != Path.cwd() and _is_path(parameter, text, root):
            text = str(root / text)
        if not isinstance(parameter.type, click.Path):  # a folder may be another command's concern
            converted = parameter.type.convert(text, parameter, context)
            if parameter.callback:
                parameter.callback(context, parameter, converted)
            text = converted
        values.append(text)
    return values if parameter.multiple else values[0]
