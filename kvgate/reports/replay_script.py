"""A program that has kvgate replay one case. It serves where `reproducer` has nothing plainer."""

from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import BaseCase
from kvgate.reports.findings import replay_options
from kvgate.runner.result import Result


def replay_script(result: Result, case: BaseCase) -> str:
    return f'''\
import pathlib
import tempfile

from kvgate.cli import main

CASE = """\\
{casefile.dumps(case)}"""

with tempfile.TemporaryDirectory() as folder:
    path = pathlib.Path(folder, "case.json")
    path.write_text(CASE)
    main(["replay", {result.target!r}, str(path), "--out", folder, *{replay_options(result)!r}])
'''
