"""The options and the error handling that the commands share."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import click

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun
from kvgate.core.gpus import GPUS
from kvgate.models import reading
from kvgate.properties.ops.attention.model_config import Layers, on_one_gpu
from kvgate.runner.conclusion import NOT_CHECKED
from kvgate.runner.run import INTERRUPTED
from kvgate.runner.workers.protocol import DEFAULT_TIMEOUT


def stacked(*options: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Combine several options into one decorator."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".kvgate",
    help="The folder for results.",
)
common = stacked(
    click.option("--device", default="auto", help="cpu, cuda or cuda:N. auto prefers a GPU."),
    click.option(
        "--source",
        type=click.Path(exists=True, file_okay=False),
        help="The folder that holds the target's package, such as the parent of vllm/.",
    ),
    out,
    click.option(
        "--timeout",
        type=click.FloatRange(0, 10**6, min_open=True),
        default=DEFAULT_TIMEOUT,
        help="Seconds for one call, not counting compilation. Large cases on a CPU get more.",
    ),
)
arch = click.option(
    "--arch",
    type=click.Choice(list(GPUS), case_sensitive=False),
    help="On a CPU, tell the target that it has this GPU. Engines' backends get one by default.",
)
strict = click.option("--strict", is_flag=True, help="Test as if the target had no `assumes`.")
model = stacked(
    click.option(
        "--model",
        metavar="NAME_OR_CONFIG",
        help="Check only this model's shapes: a config.json, its folder, or a Hugging Face name.",
    ),
    click.option(
        "--tensor-parallel",
        type=click.IntRange(1, 1024),
        default=1,
        metavar="N",
        help="With --model, check the share of the heads that one of N GPUs has.",
    ),
)


def layers_of(model: str | None, gpus: int = 1) -> Layers:
    """Return a model's layers as one GPU has them, when `gpus` GPUs share the heads."""
    if gpus < 1:
        raise CannotRun(f"--tensor-parallel must be at least 1, not {gpus}")
    if model is None:
        if gpus > 1:
            raise CannotRun("--tensor-parallel needs --model")
        return Layers()
    whole = jsonfile.load(_config_file(model), reading.read, mebibytes=8)
    try:
        cases = [on_one_gpu(layer, gpus) for layer in whole.cases]
    except ValueError as error:
        raise CannotRun(f"--tensor-parallel {gpus}: {error}") from None
    return whole._replace(cases=tuple(dict.fromkeys(cases)))


def _config_file(model: str) -> Path:
    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    if not path.exists() and path.suffix != ".json":
        try:
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        except ImportError:
            raise CannotRun(
                f"{model} is not a file; to download it, install kvgate[model]"
            ) from None
        except Exception as error:
            reason = str(error).strip().splitlines()[0]
            raise CannotRun(f"{model} is not a file, and cannot be downloaded: {reason}") from None
    return path


@contextmanager
def exit_two_on_error() -> Iterator[None]:
    """Turn any error into exit code 2, since 1 must always mean that a kernel failed."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that a target MODULE:NAME may be in this folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        click.echo(f"error: {reason_for(error)}", err=True)
        sys.exit(NOT_CHECKED)


def reason_for(error: BaseException) -> str:
    """Return why a command stopped. If the error is a bug in kvgate, print its traceback too."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if not isinstance(error, CannotRun | OSError):
        traceback.print_exception(error)
    return str(error).encode(errors="backslashreplace").decode()


def require_text(*names: object) -> None:
    """Refuse a file name that is not valid UTF-8, since result.json could not hold it."""
    for name in map(str, names):
        try:
            name.encode()
        except UnicodeEncodeError:
            raise CannotRun(f"{name!a} is not a UTF-8 name: rename it, or link to it") from None
