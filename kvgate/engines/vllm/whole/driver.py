"""Start vLLM's engine with the ideal model, and report each of its steps."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from kvgate.engines.vllm.whole.client import Client
from kvgate.engines.vllm.whole.tap import Tap
from kvgate.engines.vllm.whole.tiny_model import TinyModel, config_of
from kvgate.properties.ops.engine.model import IdealModel, Step

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_USE_V2_MODEL_RUNNER="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)


@cache
def parser() -> Any:
    """Return vLLM's parser for the flags of an engine."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm/engine", allow_abbrev=False))


def start(model: IdealModel, flags: list[str]) -> Any:
    from vllm import EngineArgs, LLMEngine, ModelRegistry

    TinyModel.ideal = model
    ModelRegistry.register_model("TinyModel", TinyModel)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(model)))
        arguments = EngineArgs.from_cli_args(parser().parse_args(["--model", folder, *flags]))
        return LLMEngine.from_engine_args(arguments)


def serve(engine: Any, model: IdealModel) -> Iterator[Step]:
    """Yield each of the engine's steps, until it has no request left."""
    client = Client(engine, model.requests)
    tap = Tap(engine, client.numbers)
    for step in itertools.count():
        client.act(step)
        outputs = engine.step() if engine.has_unfinished_requests() else []
        yield tap.take_step(client.receive(outputs))
        if client.has_sent_all and not engine.has_unfinished_requests():
            return
