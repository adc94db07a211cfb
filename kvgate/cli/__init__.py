"""The `kvgate` command."""

import io
import sys
from importlib import resources

import click

from kvgate import __version__
from kvgate.cli import options, settings
from kvgate.cli.backends import backends
from kvgate.cli.bench import bench
from kvgate.cli.check import check, replay
from kvgate.cli.compare import compare
from kvgate.cli.compile import compile
from kvgate.cli.fuzz import fuzz
from kvgate.cli.model import model
from kvgate.cli.packs import export, verify
from kvgate.cli.watch import watch


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="kvgate")
@click.pass_context
def main(context: click.Context) -> None:
    """Check paged-attention and KV-cache kernels against a float64 oracle.

    A TARGET is the kernel to check. Give a name that `kvgate backends` lists, a shared library,
    a solution of FlashInfer-Bench, or FILE.py:NAME or MODULE:NAME. There, NAME is a Backend
    class, an instance of one, or a function that is decorated with @kvgate.gate.

    The exit code is 0 for a pass, 1 if the kernel failed, and 2 if the check could not be done.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # printing "±" must not raise in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with options.exit_two_on_error():
        context.default_map = settings.defaults(main.commands)


_COMMANDS = check, replay, fuzz, watch, compare, export, verify, compile, model, backends, bench
for command in _COMMANDS:
    main.add_command(command)


@main.command()
def header() -> None:
    """Print kvgate.h, the interface for a port in C, C++ or CUDA."""
    click.echo(resources.files("kvgate").joinpath("kvgate.h").read_text(), nl=False)
