"""`kvgate watch`."""

import re
from pathlib import Path

import click

from kvgate.cli import options, running
from kvgate.cli.unused import refuse_given
from kvgate.core.errors import CannotRun
from kvgate.reports.live import LiveProgress
from kvgate.runner.result import Result


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option(
    "--budget",
    type=click.FloatRange(0, 100, min_open=True),
    default=5.0,
    metavar="PERCENT",
    help="The share of the server's time within which the watch paces itself.",
)
@click.option(
    "--everything",
    is_flag=True,
    help="Judge every query of every step, in every layer. The server waits for the judge.",
)
@click.option(
    "--layer",
    "layers",
    type=click.IntRange(min=0),
    multiple=True,
    metavar="N",
    help="Judge only this layer. May be repeated. Default: the first and the last of each kind.",
)
@click.option(
    "--memory",
    type=click.FloatRange(0.001, 4096),
    default=2.0,
    metavar="GIB",
    help="The host's memory in which keys and values are kept.",
)
@click.option("--judge-on", default="cpu", metavar="DEVICE", help="cpu, cuda or cuda:N.")
@options.out
def watch(
    command: tuple[str, ...],
    budget: float,
    everything: bool,
    layers: tuple[int, ...],
    memory: float,
    judge_on: str,
    out: Path,
) -> None:
    """Run a vLLM server, and judge its attention while it serves.

    COMMAND is any command that starts vLLM, as in `kvgate watch -- vllm serve NAME`. A failure is
    printed and saved at once. The verdict comes when the server ends, or on Ctrl-C.
    """

    def ran(progress: LiveProgress) -> Result:
        from kvgate.watch import server

        if everything:
            refuse_given("budget", "--everything takes whatever time it needs")
        share, device = None if everything else budget / 100, _checked(judge_on)
        settings = server.Settings(share, list(layers), int(memory * 2**30), device, out)
        return server.watch(command, settings, progress)

    running.report(ran, "the server", out, has_progress_bar=False)


def _checked(device: str) -> str:
    import torch

    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", device)):
        raise CannotRun(f"--judge-on takes cpu, cuda or cuda:N, and not {device!r}")
    if device != "cpu" and int(match[1] or 0) >= torch.cuda.device_count():
        raise CannotRun(f"--judge-on {device}: torch sees {torch.cuda.device_count()} GPUs")
    return device
