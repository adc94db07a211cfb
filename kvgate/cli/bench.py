"""`kvgate bench`."""

import sys
from importlib.util import find_spec
from pathlib import Path

import click
import msgspec

from kvgate.cli import options
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun, unknown
from kvgate.reports import bench as report
from kvgate.reports.files import Folder


@click.command()
@click.argument("target", default="triton")
@click.option(
    "--workload",
    "names",
    multiple=True,
    help="A workload or a group: default, tuned, held-out, mla or sparse. May be repeated.",
)
@click.option(
    "--peer", "peers", multiple=True, help="Time only this peer, or `none`. May be repeated."
)
@options.common
def bench(
    target: str,
    names: tuple[str, ...],
    peers: tuple[str, ...],
    device: str,
    source: str | None,
    out: Path,
    timeout: float,
) -> None:
    """Time TARGET on a GPU, beside the kernels of vLLM and SGLang that it can find."""
    with options.exit_two_on_error(), Folder(out):
        from kvgate.runner.workers.server import choose_device

        if choose_device(device) == "cpu":
            raise CannotRun("bench needs a GPU: the interpreter's times mean nothing")
        if find_spec("triton") is None:
            raise CannotRun("bench needs Triton, which is not installed")

        from kvgate.bench import run, workloads

        chosen = workloads.named(names or ["default"])
        if misspelt := set(peers) - {*run.PEERS, "none"}:
            raise CannotRun(unknown("peer", min(misspelt), run.PEERS))
        wanted = [peer for peer in peers or run.PEERS if peer != "none"]
        if target == "triton":
            run.compile_ahead(chosen, source, wanted)
        result = run.run(target, source, chosen, lambda name: click.echo(name, err=True), wanted)
        write_atomically(out / "bench.json", msgspec.json.format(msgspec.json.encode(result)))
        report.show(result)
        times = [
            workload.times[target] for workload in result.workloads if target in workload.times
        ]
        if not times:
            raise CannotRun(f"{target} supports none of the workloads")
    sys.exit(int(any(time.wrong for time in times)))
