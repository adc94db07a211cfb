"""`kvgate header`."""

from importlib import resources

import click


@click.command()
def header() -> None:
    """Print kvgate.h, the interface for a port in C, C++ or CUDA."""
    click.echo(resources.files("kvgate").joinpath("kvgate.h").read_text(), nl=False)
