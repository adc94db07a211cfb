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

out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".kvgate",
    show_default=True,
    help="The folder for results.",
)
_OPTIONS = (
    click.option(
        "--device", default="auto", help="cpu, cuda or cuda:N. Default: a GPU if there is one."
    ),
    click.option(
        "--source",
        type=click.Path(exists=True, file_okay=False),
        help="The folder that holds the project's package, such as vllm/.",
    ),
    out,
    click.option(
        "--timeout",
        type=click.FloatRange(0, 10**6, min_open=True),
        default=DEFAULT_TIMEOUT,
        show_default=True,
        help="Seconds for a case, compiling excluded. Large cases on a CPU get more.",
    ),
)
arch = click.option(
    "--arch",
    type=click.Choice(list(GPUS), case_sensitive=False),
    help="On a CPU, the GPU that the target is told it has. "
    "Default: one that suits an engine, or none.",
)
strict = click.option("--strict", is_flag=True, help="Ignore the target's `assumes`.")

model = click.option(
    "--model",
    metavar="NAME_OR_CONFIG",
    help="Search only this model's shapes: a config.json, its folder, or a Hugging Face name.",
)
tensor_parallel = click.option(
    "--tensor-parallel",
    type=click.IntRange(1, 1024),
    default=1,
    metavar="N",
    help="With --model, search the heads that one of N GPUs has.",
)


def layers_of(model: str | None, gpus: int = 1) -> Layers:
    """The layers that one of `gpus` GPUs has of a model."""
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
            raise CannotRun(f"{model} is no file; to download it, install kvgate[model]") from None
        except Exception as error:
            reason = str(error).strip().splitlines()[0]
            raise CannotRun(f"{model} is no file, and cannot be downloaded: {reason}") from None
    return path


def stacked(*options: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


common = stacked(*_OPTIONS)


@contextmanager
def exit_two_on_error() -> Iterator[None]:
    """Exit code 1 is kept for a kernel's failure, so nothing else may end that way."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for MODULE:NAME
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        click.echo(f"error: {reason_for(error)}", err=True)
        sys.exit(NOT_CHECKED)


def reason_for(error: BaseException) -> str:
    """Why a command stopped. An error that is kvgate's own fault also prints its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if not isinstance(error, CannotRun | OSError):
        traceback.print_exception(error)
    return str(error).encode(errors="backslashreplace").decode()


def require_text(*names: object) -> None:
    """Results are JSON, which has no way to hold a file name that is not text."""
    for name in map(str, names):
        try:
            name.encode()
        except UnicodeEncodeError:
            raise CannotRun(f"{name!a} is not a UTF-8 name: rename it, or link to it") from None
