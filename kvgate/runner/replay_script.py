"""A program that has kvgate replay one case. It serves where `reproducer` has nothing plainer."""

from kvgate.core import casefile
from kvgate.core.case import Case
from kvgate.runner import protocol


def replay_script(target: protocol.Target, case: Case) -> str:
    options = ["--source", target.source] if target.source else []
    options += ["--strict"] * target.strict
    return f'''\
import pathlib
import tempfile

from kvgate.cli import main

CASE = """\\
{casefile.dumps(case)}"""

with tempfile.TemporaryDirectory() as folder:
    path = pathlib.Path(folder, "case.json")
    path.write_text(CASE)
    main(["replay", {target.name!r}, str(path), "--out", folder, *{options!r}])
'''
