"""Measure what `kvgate watch` costs: serve one model twice, once watched, and load each in turn.

MODEL and FLAGS go to `vllm serve`. Both servers run at once, so give each under half of the GPU.
"""

import json
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import click

_SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
_SHARED_TOKENS = 100  # Every prompt begins alike, as with a system prompt.


def _free_port() -> int:
    """vLLM shares a port that is in use, and another server would then get the load."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _serving(command: list[str], port: int) -> Iterator[subprocess.Popen[bytes]]:
    address = ["--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"]
    with subprocess.Popen([*command, *address]) as server:
        try:
            yield server
        finally:
            server.send_signal(signal.SIGINT)


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with suppress(OSError):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
            return
        time.sleep(1)
    raise click.ClickException("a server did not start")


def _complete(port: int, request: dict[str, object]) -> int:
    body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
    post = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body, headers)
    with urllib.request.urlopen(post) as reply:
        return json.load(reply)["usage"]["total_tokens"]


def _requests(seed: int, count: int, longest: int) -> list[dict[str, object]]:
    draw = random.Random(seed)

    def request() -> dict[str, object]:
        own = draw.choices(range(1000, 30_000), k=draw.randint(1, longest - _SHARED_TOKENS))
        prompt = [*range(1000, 1000 + _SHARED_TOKENS), *own]
        return {"prompt": prompt, "max_tokens": draw.randint(16, 256), "ignore_eos": True}

    return [request() for _ in range(count)]


@click.command(help=__doc__, context_settings={"allow_interspersed_args": False})
@click.option("--clients", default=64, show_default=True)
@click.option("--requests", default=256, show_default=True, help="In each round.")
@click.option("--longest", default=2000, show_default=True, help="The most tokens in a prompt.")
@click.option("--rounds", default=5, show_default=True, help="After one that warms up.")
@click.argument("model")
@click.argument("flags", nargs=-1)
def main(
    clients: int, requests: int, longest: int, rounds: int, model: str, flags: tuple[str, ...]
) -> None:
    serve, watch = [*_SERVE, model, *flags], [sys.executable, "-m", "kvgate", "watch", "--"]
    ports, ratios = {"plain": _free_port(), "watched": _free_port()}, []
    with (
        _serving(serve, ports["plain"]) as plain,
        _serving([*watch, *serve], ports["watched"]) as watched,
        ThreadPoolExecutor(clients) as pool,
    ):
        _wait_for(plain, ports["plain"])
        _wait_for(watched, ports["watched"])
        for seed in range(rounds + 1):
            load, speeds = _requests(seed, requests, longest), {}
            for name in sorted(ports, reverse=seed % 2 == 1):
                began = time.monotonic()
                tokens = sum(pool.map(partial(_complete, ports[name]), load))
                speeds[name] = tokens / (time.monotonic() - began)
            click.echo(", ".join(f"{name} {speeds[name]:,.0f} tokens a second" for name in ports))
            ratios.append(speeds["watched"] / speeds["plain"])
    click.echo(
        f"the watched server's throughput is {statistics.median(ratios[1:]):.3f} of the other's"
    )


if __name__ == "__main__":
    main()
