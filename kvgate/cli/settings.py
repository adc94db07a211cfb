"""Defaults for the options, from [tool.kvgate] in the nearest pyproject.toml.

A key in [tool.kvgate] applies to every command that has that option. A key in a table such as
[tool.kvgate.fuzz] applies only to that command.
"""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click

from kvgate.adapters import registry
from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown

Commands = Mapping[str, click.Command]
_TARGETS = ("target", "declarer")  # the names of the commands' TARGET argument


def defaults(commands: Commands, folder: Path | None = None) -> dict[str, dict[str, Any]]:
    """Return click's `default_map`: for each command, the values that the settings give."""
    folder = (folder or Path.cwd()).absolute()
    files = (each / "pyproject.toml" for each in (folder, *folder.parents))
    path = next((file for file in files if file.is_file()), None)
    return load(path, commands) if path else {name: {} for name in commands}


def load(path: Path, commands: Commands) -> dict[str, dict[str, Any]]:
    text = jsonfile.text_of(path, mebibytes=4)
    try:
        # A file that never mentions kvgate is not parsed, so its mistakes cannot stop a run.
        tool = tomllib.loads(text).get("tool") if "kvgate" in text else None
        table = tool.get("kvgate", {}) if isinstance(tool, dict) else {}
        if not isinstance(table, dict):
            raise ValueError("tool.kvgate must be a table")
        return _by_command(table, commands, path.parent)
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path}: {jsonfile.one_line(error)}") from None


def _keys(command: click.Command) -> dict[str, click.Parameter]:
    """Map each setting's key to its parameter, as `fail_fast` to the option --fail-fast."""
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
    if misspelt := own.keys() - commands.keys():
        raise ValueError(f"tool.kvgate: {unknown('command', min(misspelt), commands)}")
    every_key = {key for command in commands.values() for key in _keys(command)}
    shared = _by_key("tool.kvgate", shared, every_key)
    result: dict[str, dict[str, Any]] = {name: {} for name in commands}
    for name, command in commands.items():
        keys = _keys(command)
        specific = _by_key(f"tool.kvgate.{name}", own.get(name, {}), keys)
        for key, (place, value) in [*shared.items(), *specific.items()]:
            if key in keys:
                try:
                    result[name][str(keys[key].name)] = _value(command, keys[key], value, root)
                except click.BadParameter as error:
                    raise ValueError(f"{place}: {error.message}") from None
    return result


def _by_key(where: str, table: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return each setting's place and value, by its key. `fail-fast` has the key `fail_fast`."""
    found: dict[str, tuple[str, Any]] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in known:
            raise ValueError(f"{where}: {unknown('setting', written, known)}")
        if key in found:
            raise ValueError(f"{found[key][0]} and {where}.{written} are one setting: keep one")
        found[key] = f"{where}.{written}", value
    return found


def _is_path(parameter: click.Parameter, text: str, root: Path) -> bool:
    """Return whether a value is a path, or starts with one, as the target mine.py:Mine does."""
    if parameter.name in _TARGETS:
        return registry.is_file(text) or text.rpartition(":")[0].endswith(".py")
    if parameter.name == "model":  # anything else is a name on Hugging Face
        return text.endswith(".json") or (root / text).exists()
    return isinstance(parameter.type, click.Path)


def _value(command: click.Command, parameter: click.Parameter, value: Any, root: Path) -> Any:
    """Convert a value now, so that an error can name its key. A path starts from `root`."""
    many = parameter.multiple and isinstance(value, list)
    context, values = click.Context(command), []
    for each in value if many else [value]:
        if not isinstance(each, str | int | float) or each != each or "\0" in str(each):
            raise click.BadParameter(f"{each!r} is not a string, a number or a boolean")
        text = str(each)
        if root != Path.cwd() and _is_path(parameter, text, root):
            text = str(root / text)
        if not isinstance(parameter.type, click.Path):  # only a command that uses a path checks it
            converted = parameter.type.convert(text, parameter, context)
            if parameter.callback:
                parameter.callback(context, parameter, converted)
            text = converted
        values.append(text)
    return values if parameter.multiple else values[0]
