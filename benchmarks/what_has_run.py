"""Print the page that says which of the engines' backends have run, and what stops the others.

The runs of the gate are recorded in what_has_run.toml. Every other name in the registries of the
engines in the folder SOURCE is tried, on each GPU that kvgate can pose as.
"""

import multiprocessing
import re
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click

from kvgate import interpreter
from kvgate.adapters import loading
from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.engines import sglang, vllm

_RUNS = Path(__file__).with_suffix(".toml")
_GPUS = {"vllm": ("sm90", "sm100", "gfx942", "gfx950", "gfx1100"), "sglang": ("sm90",)}
_PLACEHOLDERS = ("TORCH_SDPA", "NO_ATTENTION", "CUSTOM")  # of vLLM, with no class of their own
# A try that stopped before its first step has one of these in its message. The first is earliest.
_STAGES = ("ROCm version", "compute capability", "it picks", "no plain layer", "cannot make a")
_HEAD = """\
# Which backends have run

This page lists every attention backend of vLLM 0.35.0 and SGLang 1.0.1. A backend *has run* if
the target [`vllm/NAME`](vllm.md) or [`sglang/NAME`](sglang.md) ran the backend's own attention
kernel, and kvgate judged the output. [Findings](findings.md) explains the failures.

The runs marked "Hopper" are far less than the whole gate. Each had a few fixed steps, and then
the cases of the properties `accuracy`, `visibility` and `poison` for under a minute.

`python -m benchmarks.what_has_run .venv/peers > docs/what-has-run.md` makes this page. It tries
each of the other backends on a CPU that poses as each GPU in turn, and quotes the try that got
furthest. A backend that lacks only a library here may well run on its own GPU."""

Stops = dict[str, str | None]  # why each name cannot run, or None if it can


def stops_on(gpu: str, engine: str, source: str) -> Stops:
    """Try every backend of an engine. A process can pose as only one GPU."""
    interpreter.enable()
    posing.ASKED.set(gpu)
    stops: Stops = {}
    for name in _registered(engine, source):
        try:
            loading.load(f"{engine}/{name}", source)  # Loading tries a decode and a prefill.
            stops[name] = None
        except CannotRun as stop:
            stops[name] = str(stop)
    return stops


def _registered(engine: str, source: str) -> list[str]:
    if engine == "sglang":
        sglang.start(source, "")
        return list(
            sglang.SGLANG.module("srt.layers.attention.attention_registry").ATTENTION_BACKENDS
        )
    vllm.start(source, "")
    members = vllm.VLLM.lookup("AttentionBackendEnum").__members__
    return [name for name in members if name not in _PLACEHOLDERS]


def _tries(engine: str, source: Path) -> dict[str, Stops]:
    """Return the stops on each GPU."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return {x: pool.submit(stops_on, x, engine, str(source)).result() for x in _GPUS[engine]}


def _furthest(stops: dict[str, str]) -> tuple[str, str]:
    """Return the GPU on which a backend got furthest, and what stopped it there."""

    def earliness(gpu: str) -> tuple[bool, ...]:
        return tuple(sign in stops[gpu] for sign in _STAGES)

    gpu = min(stops, key=earliness)
    opening = r"^\S+ (takes no plain layer on this GPU|cannot be made without a GPU): "
    advice = r"; (this adapter was written|that needs a library).*"
    return gpu, re.sub(f"{opening}|{advice}", "", stops[gpu])


def section(label: str, runs: dict[str, Any], tries: dict[str, Stops]) -> str:
    """Return an engine's two tables. A recorded run on a CPU must agree with the tries."""
    names, stopped = list(next(iter(tries.values()))), dict[tuple[str, str], list[str]]()
    if unknown := runs.keys() - {*names}:
        raise click.ClickException(f"{label} has no backend {min(unknown)}")
    for name in names:
        stops = {gpu: stop for gpu, by_name in tries.items() if (stop := by_name[name])}
        if name not in runs and len(stops) < len(tries):
            raise click.ClickException(f"{name} can run: gate it, and record that in {_RUNS.name}")
        if name not in runs:
            stopped.setdefault(_furthest(stops), []).append(name)
        elif (gpu := runs[name].get("posed")) in stops:
            raise click.ClickException(f"{name} no longer runs as {gpu}: {stops[gpu]}")
    lines = [f"## {label}: {len(runs)} of {len(names)} have run", ""]
    lines += ["| Backend | Where | What ran | Result |", "|---|---|---|---|"]
    for name, run in runs.items():
        where = f"CPU, as {run['posed']}" if "posed" in run else run["where"]
        lines.append(f"| `{name}` | {where} | {run['ran']} | {run['result']} |")
    lines += [
        "",
        "These have not run:",
        "",
        "| Backend | Tried as | What stops it |",
        "|---|---|---|",
    ]
    for (gpu, stop), group in stopped.items():
        lines.append(f"| {', '.join(f'`{name}`' for name in group)} | {gpu} | {stop} |")
    return "\n".join(lines)


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(source: Path) -> None:
    runs = tomllib.loads(_RUNS.read_text(encoding="utf-8"))
    sections = (
        section(label, runs[label.lower()], _tries(label.lower(), source))
        for label in ("vLLM", "SGLang")
    )
    click.echo("\n\n".join([_HEAD, *sections]))


if __name__ == "__main__":
    main()
