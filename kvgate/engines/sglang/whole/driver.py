"""Start SGLang's scheduler in this process with the ideal model, and report each of its steps."""

import argparse
import copy
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kvgate.engines.sglang.whole.client import Client
from kvgate.engines.sglang.whole.drafter import Drafter
from kvgate.engines.sglang.whole.tap import Tap
from kvgate.engines.sglang.whole.tiny_model import TinyModel, config_of
from kvgate.properties.ops.engine.model import IdealModel, Step

os.environ.update(
    # SGLang imports all of its models unless it is given a package of others. This one has none.
    SGLANG_EXTERNAL_MODEL_PACKAGE="json",
    # These two are cut, like the windows, so that short requests reach them. The first is how far
    # a request grows before the pages behind its window are freed. The second is how much of an
    # answer the scheduler keeps room for, beyond which it must retract requests.
    SGLANG_SWA_EVICTION_INTERVAL="2",
    SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION="1",
    SGLANG_HOST_IP="127.0.0.1",
)


class Mailbox:
    """Takes the place of the scheduler's sockets. As in those, each message is copied."""

    def __init__(self) -> None:
        self.messages: list[Any] = []

    def send_pyobj(self, message: Any, **_: Any) -> None:
        self.messages.append(copy.deepcopy(message))

    def take(self) -> list[Any]:
        messages, self.messages = self.messages, []
        return messages


@cache
def parser() -> argparse.ArgumentParser:
    """Return SGLang's parser for the flags of a server."""
    from sglang.srt.server_args import ServerArgs

    flags = argparse.ArgumentParser(prog="sglang/engine", allow_abbrev=False)
    ServerArgs.add_cli_args(flags)
    return flags


def published(model: IdealModel, flags: list[str], folder: str) -> Any:
    """Write the model's config into `folder`, and make these flags the settings of the process."""
    from sglang.srt import runtime_context
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.models.registry import ModelRegistry
    from sglang.srt.server_args import ServerArgs

    TinyModel.ideal, ModelRegistry.models["TinyModel"] = model, TinyModel
    parsed = parser().parse_args(["--model-path", folder, *flags])
    most_rows = (len(model.requests) + 1) * (parsed.context_length + 8)
    Path(folder, "config.json").write_text(json.dumps(config_of(model, most_rows)))
    arguments = ServerArgs.from_cli_args(parsed)
    parallel_state.destroy_model_parallel()  # These belong to the engine before this one.
    bootstrap._PARALLEL_INITIALISED = False
    runtime_context.reset_context()
    arguments.resolve_once()
    arguments.check_server_args()
    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    return arguments


def scheduler_for(arguments: Any) -> Any:
    """Return a scheduler that has no socket and no thread to watch it."""
    from sglang.srt.managers import scheduler
    from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
    from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
    from sglang.srt.speculative import ngram_worker

    sender = SenderWrapper(Mailbox())
    channels = SchedulerIpcChannels(
        recv_from_tokenizer=None,
        send_to_tokenizer=sender,
        send_to_detokenizer=sender,
        send_metrics_from_scheduler=None,
    )
    with (
        mock.patch.object(SchedulerIpcChannels, "create", return_value=channels),
        mock.patch.object(scheduler, "create_load_snapshot_writer", return_value=None),
        mock.patch.object(scheduler, "create_scheduler_watchdog"),
        mock.patch.object(ngram_worker, "NgramCorpus", Drafter),
    ):
        return scheduler.Scheduler(arguments, SimpleNamespace(nccl_port=0))


@contextmanager
def pools_of_two_shapes() -> Iterator[None]:
    """Let the windowed layers have heads of their own shape. SGLang allows it by a model's name."""
    from sglang.srt.configs.model_config import ModelConfig

    derive = ModelConfig._derive_hybrid_model

    def deriving(config: Any) -> None:
        derive(config)
        config.is_hybrid_swa_compress = config.is_hybrid_swa and config.hf_config.has_two_shapes

    with mock.patch.object(ModelConfig, "_derive_hybrid_model", deriving):
        yield


@contextmanager
def groups_of_one() -> Iterator[None]:
    """Give SGLang process groups that send nothing. Real ones would listen on ports, in threads."""
    from torch.testing._internal.distributed import fake_pg

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "fake", store=fake_pg.FakeStore(), rank=0, world_size=1
        )
    new_group = torch.distributed.new_group

    def silent_group(ranks: list[int], **_: Any) -> Any:
        return new_group(ranks, backend="fake")

    with (
        mock.patch.object(torch.distributed, "new_group", silent_group),
        mock.patch.object(torch.distributed, "monitored_barrier"),
    ):
        yield


def start(model: IdealModel, flags: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder, pools_of_two_shapes(), groups_of_one():
        return scheduler_for(published(model, flags, folder))


def serve(scheduler: Any, model: IdealModel) -> Iterator[Step]:
    """Yield each turn of the scheduler's own event loop, until it has no request left."""
    client, tap = Client(model.requests, scheduler.model_config.context_len), Tap(scheduler)
    inbox, outbox = Mailbox(), scheduler.ipc_channels.send_to_detokenizer.socket

    def receive(receiver: Any) -> list[Any]:
        scheduler.gracefully_exit = True  # The loop ends after this turn, and keeps its state.
        return inbox.take()

    for step in itertools.count():
        for message in client.messages(step):
            inbox.send_pyobj(message)
        scheduler.gracefully_exit, was_idle = False, scheduler.is_fully_idle()
        with mock.patch.object(type(scheduler.request_receiver), "_pull_raw_reqs", receive):
            scheduler.run_event_loop()
        yield tap.take_step(client.receive(outbox.take()))
        # In a turn with nothing to do, the scheduler checks that no page has leaked.
        if client.has_sent_all and was_idle and scheduler.is_fully_idle():
            return
