"""Serve the ideal model's requests with vLLM's engine, and report each step.

A finding's script holds a copy of this file, so it may import nothing of kvgate but the model.
"""

import copy
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgate.properties.ops.engine.model import (
    STOP,
    VOCABULARY,
    Chunk,
    IdealModel,
    LayerCall,
    Request,
    Step,
)

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_USE_V2_MODEL_RUNNER="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

_LOGIT = 30.0  # of the predicted token; all the others are 0


class TinyModel(torch.nn.Module):
    """vLLM's attention layers, with the ideal model's numbers in place of every other layer."""

    ideal: IdealModel  # It is set before vLLM builds the model.

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        numbers = range(len(self.ideal.layers))
        self.layers = torch.nn.ModuleList(self._attention(vllm_config, n) for n in numbers)
        self.chunks: list[Chunk] = []  # those of the step that is running, or none in a warm-up
        self.outputs: list[Tensor] = []

    def _attention(self, vllm_config: Any, number: int) -> torch.nn.Module:
        from vllm.model_executor.layers import attention

        layer, slopes = self.ideal.layers[number], self.ideal.by_head(number, "alibi")
        sinks = self.ideal.by_head(number, "sinks")
        options = {
            "per_layer_sliding_window": layer["window"],
            "attention_chunk_size": layer["chunk"],
            "logits_soft_cap": layer["softcap"],
            "alibi_slopes": None if slopes is None else slopes.tolist(),
            "sinks": None if sinks is None else sinks.to(self.ideal.dtype),
            "kv_sharing_target_layer_name": _name(layer["owner"])
            if layer["shares_cache"]
            else None,
        }
        kind = attention.ChunkedLocalAttention if layer["chunk"] else attention.Attention
        return kind(
            num_heads=layer["kv_heads"] * layer["gqa_ratio"],
            head_size=layer["head_size"],
            scale=layer["head_size"] ** -0.5,
            num_kv_heads=layer["kv_heads"],
            cache_config=vllm_config.cache_config,
            prefix=_name(number),
            **{name: value for name, value in options.items() if value is not None},
        )

    def forward(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
        histories, predicted = [0] * len(input_ids), [0] * len(input_ids)
        for chunk in self.chunks:
            histories[chunk.rows] = self.ideal.histories(chunk)[-len(chunk.tokens) :]
            predicted[chunk.rows] = self.ideal.next_tokens(chunk)
        self.outputs = []
        for number, layer in enumerate(self.layers):
            projected = self.ideal.project(number, histories)
            output = layer(*(x.flatten(1).contiguous().to(input_ids.device) for x in projected))
            self.outputs.append(output.view(projected[0].shape).cpu())
        logits = _LOGIT * torch.nn.functional.one_hot(torch.tensor(predicted), VOCABULARY)
        return logits.to(input_ids.device, self.ideal.dtype)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise NotImplementedError("the ideal model has no embeddings")

    def load_weights(self, weights: Any) -> set[str]:
        return set()


def _name(layer: int) -> str:
    return f"model.layers.{layer}.attn"


class Tap:
    """Watches vLLM's model runner, to tell the model whose tokens it is about to be given.

    While the model runs, every page that no request holds is blank. In a busy server such a page
    may have just gone to another request, so a token must not depend on it.
    """

    def __init__(self, engine: Any, numbers: dict[str, int]) -> None:
        self._runner = runner = engine.model_executor.driver_worker.model_runner
        self._pool = engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        self._model, self._numbers = runner.get_model(), numbers
        self._execute_model, runner.execute_model = runner.execute_model, self._executing
        self._prepare_attn, runner.prepare_attn = runner.prepare_attn, self._preparing
        self._model.outputs = []  # A warm-up may have left some.
        self._calls: list[LayerCall] = []
        self._hidden: list[tuple[Tensor, Tensor]] = []  # each free page, and what it held
        self._preempted: list[int] = []

    def _executing(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if self._model.chunks:
            raise NotImplementedError("vLLM ran two batches in one step, and one would go unjudged")
        self._preempted += [self._numbers[name] for name in scheduled.preempted_req_ids or ()]
        result = self._execute_model(scheduled, *args, **kwargs)
        while self._hidden:
            page, before = self._hidden.pop()
            page.copy_(page.where(page != 0, before))  # A stray write into a free page stays.
        return result

    def _preparing(self, batch: Any) -> Any:
        tables, slots = prepared = self._prepare_attn(batch)
        starts = batch.query_start_loc.tolist()
        for name, start, stop in zip(batch.req_ids, starts, starts[1:], strict=False):
            rows = slice(start, stop)
            tokens, positions = batch.input_ids[rows].tolist(), batch.positions[rows].tolist()
            self._model.chunks.append(Chunk(self._numbers[name], rows, tokens, positions))
        groups = self._runner.kv_cache_config.kv_cache_groups
        for owner in (layer["owner"] for layer in self._model.ideal.layers):
            group = next(n for n, x in enumerate(groups) if _name(owner) in x.layer_names)
            own = slots[group].tolist(), tables[group][: len(batch.req_ids)].tolist()
            page_size = self._runner.kernel_block_sizes[group]
            free = self._hide_free_pages(self._model.layers[owner].kv_cache)
            self._calls.append(LayerCall(torch.empty(0), *own, page_size, free))
        return prepared

    def _hide_free_pages(self, cache: Tensor) -> list[int]:
        """Blank a layer's free pages and return them. A block may be split into several pages."""
        split, remainder = divmod(len(cache), len(self._pool.blocks))
        if remainder:
            raise TypeError("the first axis of a layer's cache does not count its pages")
        blocks = (x.block_id for x in self._pool.blocks if not (x.ref_cnt or x.is_null))
        free = [block * split + part for block in blocks for part in range(split)]
        for page in (cache[number].view(torch.uint8) for number in free):
            self._hidden.append((page, page.clone()))
            page.zero_()
        return free

    def take_step(self, answers: dict[int, list[int]]) -> Step:
        calls = zip(self._calls, self._model.outputs, strict=True)
        layers = [call._replace(output=output) for call, output in calls]
        step = Step(self._model.chunks, layers, self._preempted, answers)
        self._model.chunks, self._model.outputs, self._calls, self._preempted = [], [], [], []
        return step


@cache
def parser() -> Any:
    """Return vLLM's parser for the flags of an engine."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm/engine", allow_abbrev=False))


def start(model: IdealModel, flags: list[str]) -> Any:
    from vllm import EngineArgs, LLMEngine, ModelRegistry

    heads = max(layer["kv_heads"] * layer["gqa_ratio"] for layer in model.layers)
    config = {
        "architectures": ["TinyModel"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": VOCABULARY * heads,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": max(layer["kv_heads"] for layer in model.layers),
        "head_dim": max(layer["head_size"] for layer in model.layers),
        "max_position_embeddings": 2**20,
        "attention_chunk_size": max(layer["chunk"] or 0 for layer in model.layers) or None,
    }
    TinyModel.ideal = model
    ModelRegistry.register_model("TinyModel", TinyModel)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        arguments = EngineArgs.from_cli_args(parser().parse_args(["--model", folder, *flags]))
        return LLMEngine.from_engine_args(arguments)


class Client:
    """Sends the requests, and gathers their answers."""

    def __init__(self, engine: Any, requests: list[Request]) -> None:
        self._engine, self._requests = engine, requests
        self.numbers: dict[str, int] = {}  # the request that each of vLLM's own ids stands for now
        self.unsent = list(range(len(requests)))
        self._names: dict[int, str] = {}  # vLLM's id for each request; a session's turns share one
        self._answers: dict[int, list[int]] = {}
        self._finished: set[int] = set()

    def act(self, step: int) -> None:
        """Send and abort the requests that are due before this step."""
        for number, request in enumerate(self._requests):
            is_its_turn = not request.resumes or number - 1 in self._finished
            if number in self.unsent and request.arrives <= step and is_its_turn:
                self.unsent.remove(number)
                self._answers[number], self._names[number] = [], self._send(number, request)
                self.numbers[self._names[number]] = number
            if request.aborted == step:
                self._engine.abort_request([self._names[number]], internal=True)

    def _send(self, number: int, request: Request) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        length, most = len(request.prompt + request.answer), self._engine.model_config.max_model_len
        ends_anyway = request.answer[-1] == STOP or length == most
        sampling = SamplingParams(
            max_tokens=len(request.answer) + (8 if ends_anyway else 0),
            temperature=0,
            stop_token_ids=[STOP],
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        prompt: dict[str, Any] = {"prompt_token_ids": list(request.prompt)}
        if request.salt:
            prompt["cache_salt"] = str(request.salt)
        if request.resumes or self._has_next_turn(number):
            return self._send_turn(number, prompt, sampling)
        return self._engine.add_request(str(number), prompt, sampling, priority=request.priority)

    def _has_next_turn(self, number: int) -> bool:
        return number + 1 < len(self._requests) and self._requests[number + 1].resumes

    def _send_turn(self, number: int, prompt: dict[str, Any], sampling: Any) -> str:
        """Send a turn of a session, as `AsyncLLM` does for a stream of inputs."""
        engine, request, name = self._engine, self._requests[number], str(number)
        if request.resumes:
            last, name = self._requests[number - 1], self._names[number - 1]
            del prompt["prompt_token_ids"][: len(last.prompt + last.answer) - 1]
        settings = {"priority": request.priority, "supported_tasks": engine.get_supported_tasks()}
        turn = engine.input_processor.process_inputs(
            name, prompt, sampling, resumable=True, **settings
        )
        turn.external_req_id = name
        engine.output_processor.add_request(turn, None, None, 0)
        engine.engine_core.add_request(copy.deepcopy(turn))  # A server sends it to another process.
        return name

    def receive(self, outputs: list[Any]) -> dict[int, list[int]]:
        """Return the answer so far of each request that these outputs of vLLM are for."""
        answers = {}
        for output in outputs:
            name = self._names[int(output.request_id)]
            number, (completion,) = self.numbers[name], output.outputs
            answers[number] = self._answers[number] = [
                *self._answers[number],
                *completion.token_ids,
            ]
            if completion.finish_reason:
                self._finished.add(number)
                if self._requests[number].resumes and not self._has_next_turn(number):
                    self._engine.abort_request([name], internal=True)  # This closes the session.
        return answers


def serve(engine: Any, model: IdealModel) -> Iterator[Step]:
    """Yield each of the engine's steps, until it has no request left."""
    client = Client(engine, model.requests)
    tap = Tap(engine, client.numbers)
    for step in itertools.count():
        client.act(step)
        if not (client.unsent or engine.has_unfinished_requests()):
            return
        outputs = engine.step() if engine.has_unfinished_requests() else []
        yield tap.take_step(client.receive(outputs))
