"""The pytest plugin. It loads in every pytest run, so it imports little until a gate runs."""

from __future__ import annotations

import inspect
import os
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kvgate.core.errors import CannotRun
from kvgate.properties import registry
from kvgate.properties.operations import applicable
from kvgate.properties.ops.attention.gate import gated
from kvgate.properties.spec.case import BaseCase

if TYPE_CHECKING:
    from kvgate.cli.running import Options
    from kvgate.runner.result import Result
    from kvgate.runner.workers.pool import Pool

_POOL: pytest.StashKey[Pool] = pytest.StashKey()
_OPTIONS = (
    *("device", "profile", "seed", "only", "source", "strict", "timeout", "known", "out"),
    *("workers", "model", "tensor_parallel", "arch"),
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kvgate").addoption
    add("--kvgate-device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--kvgate-profile", choices=("quick", "full"), help="default: quick")
    add("--kvgate-seed", type=int)
    add("--kvgate-only", action="append", help="draw only such cases, as in page_size=544")
    add("--kvgate-source", help="the folder that holds a built-in target's package")
    add("--kvgate-strict", action="store_true", default=None, help="ignore what targets assume")
    add("--kvgate-timeout", type=float, help="seconds for a case (default: 20)")
    add("--kvgate-known", help="a known-failures file: only other failures fail")
    add("--kvgate-out", help="where failing cases are saved (default: .kvgate)")
    add("--kvgate-workers", type=int, help="default: one for each core, or 1 under xdist")
    add("--kvgate-arch", help="without a GPU, the one that an engine is told it has")
    add("--kvgate-model", help="check only this model's shapes: a config.json, or its name")
    add("--kvgate-tensor-parallel", type=int, help="the model's heads on one of this many GPUs")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> list[pytest.Item] | None:
    target = gated(obj)
    if target is None or not (collector.funcnamefilter(name) or collector.classnamefilter(name)):
        return None
    classes = [node.name for node in collector.listchain() if isinstance(node, pytest.Class)]
    location = f"{_short(collector.path)}:{'.'.join([*classes, name])}"
    spec = target if isinstance(target, str) else location
    return [
        GateItem.from_parent(
            collector, name=f"{name}[{each}]", spec=spec, property=each, function=obj
        )
        for each in _properties_of(target)
    ]


def _properties_of(target: Any) -> list[str]:
    """Return the properties that each get a test. If none applies, one test fails and says why."""
    if not isinstance(target, str | type):
        return applicable(target) or [registry.default_property()]
    # Only a worker loads a named target or instantiates a class, so any property may apply.
    declared = vars(target).get("capabilities") if isinstance(target, type) else None
    return registry.properties_of(getattr(declared, "CASE", BaseCase))


def pytest_unconfigure(config: pytest.Config) -> None:
    if _POOL in config.stash:
        config.stash[_POOL].close()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    notes = (v for r in reports for k, v in getattr(r, "user_properties", ()) if k == "kvgate")
    for note in dict.fromkeys(notes):
        terminalreporter.write_line(f"kvgate: {note}")


class GateItem(pytest.Item):
    """A test that checks one property of one target."""

    def __init__(self, *, spec: str, property: str, function: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec, self.property, self.directory = spec, property, Path.cwd()
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.line = code.co_firstlineno - 1 if code and code.co_filename == str(self.path) else 0
        for mark in getattr(function, "pytestmark", ()):
            self.own_markers.append(mark)
            self.keywords[mark.name] = mark

    def runtest(self) -> None:
        from kvgate.reports import findings
        from kvgate.runner import scope
        from kvgate.runner.run import INTERRUPTED

        with chdir(self.directory):
            result = self._check(self._options())
        by_other_tests = scope.left_out(
            properties=[self.property], applicable=registry.case_types()
        )
        notes = [f"not checked: {x}" for x in result.left_out if x not in by_other_tests]
        notes += findings.limits(result)
        self.user_properties += [("kvgate", f"{self.spec}: {note}") for note in notes]
        self.user_properties.append(("kvgate_cases", result.cases))
        if result.stopped == INTERRUPTED:
            self.session.shouldstop = "kvgate was interrupted"
        if result.findings:
            shown = ("FAIL  " + "\n".join(findings.lines(result, each)) for each in result.findings)
            pytest.fail("\n\n".join(shown), pytrace=False)
        if self.property in result.skipped and not result.stopped:
            pytest.skip(result.skipped[self.property])
        if not result.passed:
            raise CannotRun(result.error)

    def _options(self) -> Options:
        """Return the options in [tool.kvgate] for `check`, overridden by pytest's own."""
        from kvgate.adapters.registry import source_for
        from kvgate.cli import main, settings
        from kvgate.cli.running import Options

        saved = settings.defaults(main.commands, self.config.rootpath)["check"]
        given = {name: saved[name] for name in (*_OPTIONS, "tx") if name in saved}
        for name in _OPTIONS:
            if (value := getattr(self.config.option, f"kvgate_{name}")) is not None:
                given[name] = value
        given |= {name: Path(given[name]) for name in ("known", "out") if name in given}
        given["source"] = source_for(self.spec, given.get("source"))
        if "PYTEST_XDIST_WORKER" in os.environ:
            given.setdefault("workers", 1)
        return Options(**given, properties=(self.property,))

    def _check(self, options: Options) -> Result:
        from kvgate.reports.files import Folder
        from kvgate.reports.live import LiveProgress
        from kvgate.runner.search.check import check

        target, settings, stash = options.target(self.spec), options.settings(), self.config.stash
        with Folder(options.out, shared=True) as folder:
            if _POOL not in stash:
                stash[_POOL] = options.pool()
            result = check(stash[_POOL], target, settings, LiveProgress(folder))
            options.finished(stash[_POOL], target, result)
            try:
                folder.save(result)
            except (CannotRun, OSError) as error:
                result.caveats.append(str(error))
        return result

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CannotRun):
            return f"kvgate could not run: {excinfo.value}"
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line, self.name


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
