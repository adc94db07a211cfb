"""Wrap vLLM's whole engine as a target, and turn a case's settings into vLLM's flags."""

import importlib
import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch

from kvgate.core.errors import CannotRun, described
from kvgate.engines import driving
from kvgate.engines.vllm.runner import tensors_on_the_posed_gpu
from kvgate.engines.vllm.startup import VLLM
from kvgate.engines.vllm.target import VllmTarget
from kvgate.engines.vllm.whole import client, driver, tap, tiny_model
from kvgate.properties.checks.tested import Inconclusive
from kvgate.properties.ops.engine import script
from kvgate.properties.ops.engine.backend import Backend, Capabilities, Workload
from kvgate.properties.ops.engine.case import ENGINE_FEATURES, Case
from kvgate.properties.ops.engine.model import Step
from kvgate.properties.ops.engine.parts import LAYER_FEATURES

_LIGHT_WORKER = f"{__package__}.light_worker"
_FIXED = (
    *("--load-format=dummy", "--skip-tokenizer-init", "--disable-log-stats"),
    *("--distributed-executor-backend=uni", f"--kv-cache-memory-bytes={2**30}"),
    "--gpu-memory-utilization=0.01",  # A script then runs on a GPU that is in use.
)
_GRAPH_MODES = {None: "NONE", "decodes": "FULL_DECODE_ONLY", "all": "FULL"}
_TOKENS_OF_A_MIXED_GRAPH = 24
# The settings of vLLM that a case decides, each with the way to narrow the search to one value.
_VARIED = {
    "dtype": "--only dtype=bf16",
    "kv_cache_dtype": "--only kv_dtype=fp8",
    "block_size": "--only page_size=32",
    "enable_prefix_caching": "--only prefix_caching=true",
    "enforce_eager": "--only cuda_graphs=null",
    "async_scheduling": "--only async_scheduling=false",
    **dict.fromkeys(("speculative_config", "spec_method", "spec_tokens"), "--only drafts=0"),
}


class VllmEngine(Backend):
    slow_to_load = True

    def __init__(self, flags: list[str]) -> None:
        if VLLM.is_before(0, 30):
            raise CannotRun(f"vllm/engine needs vLLM 0.30 or later, and this is {VLLM.label}")
        with VLLM.importing():
            if VLLM.posed:
                importlib.import_module(f"{__package__}.on_a_cpu")
            importlib.import_module(_LIGHT_WORKER)
        parsed = _parsed(flags)
        if any(x > 1 for name, x in vars(parsed).items() if name.endswith("parallel_size")):
            raise CannotRun("vllm/engine runs in one process: for heads, use --tensor-parallel")
        name = parsed.attention_backend
        if name is None:
            name = _default_backend()
            flags = [*flags, f"--attention-backend={name}"]
        self._flags, self._layer_target = flags, VllmTarget(name)
        c = self._layer_target.capabilities
        if c.requires:
            raise CannotRun(f"{name} needs {min(c.requires)}, which the tiny model does not have")
        self.notes = [f"the engine's attention backend is {name}"]
        features = {*ENGINE_FEATURES, *LAYER_FEATURES.keys() & c.features}
        if not VLLM.has_module("v1.worker.gpu.spec_decode.ngram.speculator"):
            features.remove("speculation")
            self.notes.append("not tested: speculation (this model runner drafts no n-grams)")
        self.capabilities = Capabilities(
            dtypes=c.dtypes,
            kv_dtypes={*c.kv_dtypes} & {*Case.VALUES["kv_dtype"]},
            page_sizes=c.page_sizes,
            features=features,
            precision=c.precision,
        )
        self.stand_ins = [
            *VLLM.replaced_parts(),
            "the model, by vLLM's attention layers with known numbers, short windows and few heads",
            "the worker's warm-up and its measuring of memory",
        ]
        if VLLM.posed:
            self.stand_ins.append("CUDA graphs, by calls of the model on their captures' metadata")
        if not VLLM.is_built:
            compiled = "vLLM's compiled cache writes and paged_attention_rocm"
            self.stand_ins.append(f"{compiled} if called, by the oracle")

    def unsupported(self, case: Case) -> str | None:
        if case.cuda_graphs and "chunked_local" in case.features:
            return "vLLM captures no chunked layer in a CUDA graph"
        layers = map(case.attention_case, range(len(case.layers)))
        return next(filter(None, map(self._layer_target.unsupported, layers)), None)

    def serve(self, workload: Workload) -> Iterator[Step]:
        flags = [*_flags_of(workload.case), *self._flags, f"--worker-cls={_LIGHT_WORKER}.Worker"]
        try:
            with _within_the_engine(), driving.without_collecting():
                engine = driver.start(workload.model, flags)
        except (ValueError, NotImplementedError) as error:
            reason = " ".join(described(error).partition("[type=")[0].split())
            raise Inconclusive(f"vLLM does not start with these settings: {reason}") from None
        yield from driving.each_within(_within_the_engine, driver.serve(engine, workload.model))

    def program(self, workload: Workload) -> str:
        definitions = script.definitions(tiny_model, tap, client, driver)
        return script.program(definitions, VLLM.label, [*_flags_of(workload.case), *self._flags])


def _default_backend() -> str:
    """Return vLLM's own first choice, or one in Triton if its compiled kernels cannot run."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import get_attn_backend

    if not VLLM.is_built:
        return "ROCM_ATTN" if current_platform.is_rocm() else "TRITON_ATTN"
    with set_current_vllm_config(VllmConfig()):
        return get_attn_backend(128, torch.bfloat16, "auto").get_name()


@contextmanager
def _within_the_engine() -> Iterator[None]:
    with driving.refusing_what_cannot_be_driven(VLLM), tensors_on_the_posed_gpu():
        yield


def _flags_of(case: Case) -> list[str]:
    # With room for one more request than the trace has, even a full batch is padded.
    requests = len(case.seqs) + (1 if case.cuda_graphs else 0)
    requests = case.step_requests or min(requests, case.step_tokens or requests)
    tokens = case.step_tokens or len(case.seqs) * (case.model_length + 8)
    compilation = {
        "mode": 0,
        "custom_ops": ["none"],
        "cudagraph_mode": _GRAPH_MODES[case.cuda_graphs],
    }
    if case.cuda_graphs:
        compilation["cudagraph_capture_sizes"] = _graph_sizes(case, requests, tokens)
    flags = {
        "compilation-config": json.dumps(compilation),
        "dtype": case.dtype,
        "kv-cache-dtype": "auto" if case.kv_dtype == "auto" else "fp8",
        "block-size": case.page_size,
        "num-gpu-blocks-override": _pool_pages(case),
        "max-model-len": case.model_length,
        "max-num-seqs": requests,
        "max-num-batched-tokens": tokens,
        "long-prefill-token-threshold": min(case.chunk_tokens or 0, case.model_length),
        "scheduling-policy": "priority" if any(x.priority for x in case.plans) else "fcfs",
    }
    if case.drafts:
        lookup = {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
        flags["speculative-config"] = json.dumps(lookup | {"num_speculative_tokens": case.drafts})
    return [
        *_FIXED,
        *(f"--{name}={value}" for name, value in flags.items()),
        "--enable-prefix-caching" if case.prefix_caching else "--no-enable-prefix-caching",
        "--async-scheduling" if case.async_scheduling else "--no-async-scheduling",
        "--no-enforce-eager" if case.cuda_graphs else "--enforce-eager",
    ]


def _pool_pages(case: Case) -> int:
    """Return the pool's size. Layers share page ids only if all are alike. Page 0 is reserved."""
    pages = math.ceil(case.model_length / case.page_size)
    owners = [layer for layer in case.layers if not layer.shares_cache]
    groups = owners if len(set(owners)) > 1 else owners[:1]
    # A window need not begin at the start of a page, so vLLM may ask for one more.
    for_one_request = sum(pages + 1 if layer.window else pages for layer in groups)
    if case.spare_pages is None:
        return 1 + for_one_request * len(case.seqs)
    return 1 + for_one_request + case.spare_pages


def _graph_sizes(case: Case, most_requests: int, most_tokens: int) -> list[int]:
    """Return so few sizes that most steps are padded. A larger step runs without a graph."""
    decode = 1 + case.drafts
    requests = min(most_requests, most_tokens // decode)
    sizes = {min(2, requests) * decode, requests * decode}
    if case.cuda_graphs == "all":
        sizes.add(min(_TOKENS_OF_A_MIXED_GRAPH, most_tokens))
    return sorted(sizes)


def _parsed(flags: list[str]) -> Any:
    """Return a user's flags as vLLM parses them. Refuse any that a case would override."""
    own = [*_flags_of(Case(drafts=1)), "--model=", "--worker-cls="]
    actions = driver.parser()._option_string_actions
    taken = {actions[flag.partition("=")[0]].dest for flag in own}
    for flag in flags:
        action = actions.get(re.split("[=.]", flag)[0].replace("_", "-"))
        if action and action.dest in _VARIED:
            raise CannotRun(f"the search varies {flag}: narrow it as in {_VARIED[action.dest]}")
        if flag.partition("=")[0] == "--config":
            raise CannotRun("--config cannot be passed on: give each of its settings as a flag")
        if action and action.dest in taken:
            raise CannotRun(f"{flag} cannot be passed on, as kvgate sets it for each trace")
        if action and action.container.title == "ModelConfig":
            raise CannotRun(f"{flag} cannot be passed on, as the model is kvgate's own")
    try:
        with redirect_stderr(io.StringIO()) as printed:
            return driver.parser().parse_args(flags)
    except SystemExit:
        reason = printed.getvalue().rpartition("error: ")[2].strip()
        raise CannotRun(f"{VLLM.label} does not take these flags: {reason}") from None
