"""The pytest plugin. It loads in every pytest run, so it imports little until a gate runs."""

from __future__ import annotations

import inspect
import os
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kvgate.core.backend import why_not
from kvgate.core.errors import CannotRun
from kvgate.core.gate import gated
from kvgate.core.vocabulary import PROPERTIES

if TYPE_CHECKING:
    from kvgate.runner.pool import Pool
    from kvgate.runner.result import Result

_POOL: pytest.StashKey[Pool] = pytest.StashKey()
_DEFAULTS = {"device": "auto", "profile": "quick", "seed": 0, "timeout": 20.0, "out": ".kvgate"}
_DEFAULTS |= dict.fromkeys(("source", "known")) | {"strict": False}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kvgate").addoption
    add("--kvgate-device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--kvgate-profile", choices=("quick", "full"), help="default: quick")
    add("--kvgate-seed", type=int)
    add("--kvgate-source", help="the folder that holds a built-in target's package")
    add("--kvgate-strict", action="store_true", default=None, help="ignore what targets assume")
    add("--kvgate-timeout", type=float, help="seconds for a case (default: 20)")
    add("--kvgate-known", help="a known-failures file: only other failures fail")
    add("--kvgate-out", help="where failing cases are saved (default: .kvgate)")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> list[pytest.Item] | None:
    target = gated(obj)
    if target is None or not (collector.funcnamefilter(name) or collector.classnamefilter(name)):
        return None
    classes = [node.name for node in collector.listchain() if isinstance(node, pytest.Class)]
    spec = (
        target
        if isinstance(target, str)
        else f"{_short(collector.path)}:{'.'.join([*classes, name])}"
    )
    # A class may set its capabilities when it is made, which happens in the worker.
    known = None if isinstance(target, str | type) else target
    return [
        GateItem.from_parent(
            collector, name=f"{name}[{each}]", spec=spec, property=each, function=obj
        )
        for each in PROPERTIES
        if known is None or why_not(known, each) is None
    ]


def pytest_unconfigure(config: pytest.Config) -> None:
    if _POOL in config.stash:
        config.stash[_POOL].close()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    notes = (v for r in reports for k, v in getattr(r, "user_properties", ()) if k == "kvgate")
    for note in dict.fromkeys(notes):
        terminalreporter.write_line(f"kvgate: {note}")


class GateItem(pytest.Item):
    """One property of one target."""

    def __init__(self, *, spec: str, property: str, function: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec, self.property, self.directory = spec, property, Path.cwd()
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.line = code.co_firstlineno - 1 if code and code.co_filename == str(self.path) else 0
        for mark in getattr(function, "pytestmark", ()):
            self.own_markers.append(mark)
            self.keywords[mark.name] = mark

    def runtest(self) -> None:
        from kvgate.reports import files, findings

        result = self._check()
        self.user_properties += [
            ("kvgate", f"{self.spec}: {note}") for note in findings.limits(result)
        ]
        self.user_properties.append(("kvgate_cases", result.cases))
        if result.findings:
            files.save_cases(result, self.directory / self._options()["out"])
            shown = ("FAIL  " + "\n".join(findings.lines(result, each)) for each in result.findings)
            pytest.fail("\n\n".join(shown), pytrace=False)
        if result.error:
            # Other properties may have nothing to say about a target; this one always has.
            if self.property == "visibility" and self.property in result.properties:
                raise CannotRun(result.error)
            pytest.skip(result.skipped[self.property])

    def _options(self) -> dict[str, Any]:
        """pytest's own, or else those that [tool.kvgate] gives `check`."""
        from kvgate.cli import main, settings

        saved = settings.defaults(main.commands, self.config.rootpath)["check"]
        given = {name: getattr(self.config.option, f"kvgate_{name}") for name in _DEFAULTS}
        return _DEFAULTS | saved | {name: x for name, x in given.items() if x is not None}

    def _check(self) -> Result:
        from kvgate.adapters import registry
        from kvgate.reports.illustrate import illustrate
        from kvgate.runner import known
        from kvgate.runner.check import Settings, check
        from kvgate.runner.pool import Pool
        from kvgate.runner.protocol import Target

        given, stash = self._options(), self.config.stash
        if _POOL not in stash:
            with chdir(self.directory):
                alone = "PYTEST_XDIST_WORKER" not in os.environ
                stash[_POOL] = Pool(given["device"], None if alone else 1)
        source = registry.source_for(self.spec, given["source"])
        target = Target(self.spec, source, given["strict"], given["timeout"])
        entries = known.load(self.directory / given["known"]) if given["known"] else ()
        settings = Settings(given["profile"], given["seed"], [self.property], known=entries)
        try:
            result = check(stash[_POOL], target, settings)
            illustrate(stash[_POOL], target, result)
            return result
        except BaseException:  # workers may be in the middle of a request
            stash[_POOL].close()
            del stash[_POOL]
            raise

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CannotRun):
            return f"kvgate could not run: {excinfo.value}"
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line, self.name


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
