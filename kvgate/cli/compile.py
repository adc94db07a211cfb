"""`kvgate compile`."""

import re

import click

from kvgate.adapters import registry
from kvgate.cli import options, running
from kvgate.cli.unused import refuse_gpu
from kvgate.core.errors import CannotRun, unknown
from kvgate.core.gpus import GPUS, USUAL
from kvgate.ports.compiling import compile_for
from kvgate.reports.live import LiveProgress
from kvgate.runner.result import Result
from kvgate.runner.workers import sources


@click.command()
@click.argument("target", default="triton")
@click.option(
    "--arch",
    "archs",
    multiple=True,
    help=f"The GPUs to compile for, out of {', '.join(GPUS)}. Default: {','.join(USUAL)}.",
)
@click.option(
    "--layers",
    type=click.IntRange(1, 400),
    default=8,
    help="How many configurations to compile for each GPU.",
)
@running.workers
@options.common
def compile(target: str, archs: tuple[str, ...], layers: int, **given: object) -> None:
    """Compile the Triton kernels that TARGET launches, with no GPU. Nothing is run."""
    run = running.Options.of(given)

    def compiled(progress: LiveProgress) -> Result:
        refuse_gpu(run.device, "compile")
        if registry.is_whole_engine(target):
            raise CannotRun("an engine cannot serve without running its kernels: compile vllm/NAME")
        # A GPU may be written as nvcc writes it, so sm_90a means sm90.
        words = " ".join(archs).lower().replace("_", "").replace(",", " ").split()
        gpus = [re.sub(r"^(sm\d+)a$", r"\1", word) for word in words] or USUAL
        if misspelt := set(gpus) - set(GPUS):
            raise CannotRun(unknown("arch", min(misspelt), GPUS))
        result = compile_for(run.target(target), dict.fromkeys(gpus), layers, run.workers, progress)
        if run.source_must_be_used and result.cases:
            result.stopped = result.stopped or sources.unused(run.source, result.loaded)
        return result

    running.report(compiled, target, run.out)
