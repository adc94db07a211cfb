"""The command line. Exit 0: passed. Exit 1: the kernel failed. Exit 2: the gate could not run."""

import io
import sys

import click

from kvgate import __version__
from kvgate.cli import options, settings
from kvgate.cli.backends import backends
from kvgate.cli.bench import bench
from kvgate.cli.check import check, replay
from kvgate.cli.compare import compare
from kvgate.cli.compile import compile
from kvgate.cli.fuzz import fuzz
from kvgate.cli.header import header
from kvgate.cli.model import model
from kvgate.cli.packs import export, verify


@click.group(
    commands=[
        check,
        replay,
        fuzz,
        compare,
        export,
        verify,
        compile,
        model,
        backends,
        bench,
        header,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="kvgate")
@click.pass_context
def main(context: click.Context) -> None:
    """Check paged-attention and KV-cache kernels against a float64 oracle.

    A TARGET is a name that `kvgate backends` lists, FILE.py:NAME or MODULE:NAME,
    naming a Backend class, an instance, or a function decorated with @kvgate.gate.
    It may also be a shared library, or a solution of FlashInfer-Bench.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale without "±" must not cost the verdict
        sys.stdout.reconfigure(errors="backslashreplace")
    with options.exit_two_on_error():
        context.default_map = settings.defaults(main.commands)
