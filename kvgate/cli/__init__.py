"""The command line. Exit 0: passed. Exit 1: the kernel failed. Exit 2: the gate could not run."""

import click

from kvgate import __version__
from kvgate.cli.backends import backends
from kvgate.cli.bench import bench
from kvgate.cli.check import check, replay


@click.group(
    commands=[check, replay, backends, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="kvgate")
def main() -> None:
    """Check paged-attention and KV-cache kernels against a float64 oracle.

    A TARGET is a name that `kvgate backends` lists, FILE.py:NAME or MODULE:NAME,
    naming a Backend class, an instance, or a function decorated with @kvgate.gate.
    """
