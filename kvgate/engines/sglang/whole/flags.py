"""Turn a case's settings into SGLang's flags, and refuse a user's flags that cannot take effect."""

import io
import math
from contextlib import redirect_stderr
from typing import Any

from sglang.srt.runtime_context import get_schedule

from kvgate.core.errors import CannotRun
from kvgate.engines.sglang.whole import driver
from kvgate.properties.ops.engine.case import Case

_FIXED = ("--load-format=dummy", "--skip-tokenizer-init", "--disable-prefill-cuda-graph")
# The flags that a case decides, each with the way to narrow the search to one value.
_VARIED = {
    "--dtype": "--only dtype=bf16",
    "--kv-cache-dtype": "--only kv_dtype=fp8",
    "--page-size": "--only page_size=1",
    "--disable-radix-cache": "--only prefix_caching=false",
    "--disable-overlap-schedule": "--only async_scheduling=false",
    "--chunked-prefill-size": "--only chunk_tokens=32",
    "--enable-mixed-chunk": "--only step_tokens=32",
    **dict.fromkeys(
        ("--disable-cuda-graph", "--disable-decode-cuda-graph"), "--only cuda_graphs=null"
    ),
    **dict.fromkeys(
        ("--speculative-algorithm", "--speculative-num-draft-tokens"), "--only drafts=0"
    ),
}
# Most other flags are for a part of a server that does not run here, and would be ignored.
PASSED_ON = (
    "--attention-backend",
    "--triton-attention-num-kv-splits",
    "--disable-hybrid-swa-memory",
    "--schedule-policy",
    "--schedule-conservativeness",
    "--radix-eviction-policy",
    "--prefill-max-requests",
)


def of_case(case: Case) -> list[str]:
    # With room for one more request than the trace has, even a full batch is padded.
    requests = case.step_requests or len(case.seqs) + (1 if case.cuda_graphs else 0)
    limits = [tokens for tokens in (case.step_tokens, case.chunk_tokens) if tokens]
    pool_tokens = _pool_pages(case) * case.page_size
    values = {
        "dtype": case.dtype,
        "kv-cache-dtype": "auto" if case.kv_dtype == "auto" else "fp8_e4m3",
        "page-size": case.page_size,
        "context-length": case.model_length,
        "max-total-tokens": pool_tokens,
        "swa-full-tokens-ratio": 1,
        "max-running-requests": requests,
        "chunked-prefill-size": min(limits, default=pool_tokens),
        "random-seed": case.seed,
    }
    flags = [*_FIXED, *(f"--{name}={value}" for name, value in values.items())]
    if case.step_tokens and not case.drafts:  # SGLang never verifies drafts beside a prefill.
        flags.append("--enable-mixed-chunk")
    if not case.prefix_caching:
        flags.append("--disable-radix-cache")
    if not case.async_scheduling:
        flags.append("--disable-overlap-schedule")
    if any(plan.priority for plan in case.plans):
        flags += ["--enable-priority-scheduling", "--schedule-low-priority-values-first"]
        flags.append("--priority-scheduling-preemption-threshold=0")
    if case.drafts:
        flags += ["--speculative-algorithm=NGRAM", "--speculative-ngram-max-bfs-breadth=1"]
        flags.append(f"--speculative-num-draft-tokens={case.drafts + 1}")
    if case.cuda_graphs:
        return [*flags, "--cuda-graph-bs-decode", *map(str, sorted({min(2, requests), requests}))]
    return [*flags, "--disable-decode-cuda-graph"]


def _pool_pages(case: Case) -> int:
    """Return the pool's size. With less than it needs, SGLang would cut an answer short."""
    page = case.page_size
    # It wants room for a prompt's whole pages, for one more page, and for the answer and a token.
    needs = [
        math.ceil(prompt / page) * page + page + (tokens - prompt + 1) + 1
        for prompt, tokens in case.seqs
    ]
    needs += [layer.window + page for layer in case.layers if layer.window]
    for_one_request = math.ceil(max(case.model_length, *needs) / page)
    if case.spare_pages is None:
        return for_one_request * len(case.seqs)
    return for_one_request + case.spare_pages


def overridden(case: Case, scheduler: Any) -> list[str]:
    """Return the fields of the case that SGLang has changed, as it does to suit some backends."""
    has_graphs = scheduler.tp_worker.model_runner.decode_cuda_graph_runner is not None
    is_kept = {
        "page_size": scheduler.page_size == case.page_size,
        "prefix_caching": scheduler.disable_radix_cache != case.prefix_caching,
        "async_scheduling": get_schedule().launches_before_result == case.async_scheduling,
        "cuda_graphs": has_graphs == bool(case.cuda_graphs),
    }
    return [field for field, kept in is_kept.items() if not kept]


def parsed(flags: list[str]) -> Any:
    """Return a user's flags as SGLang parses them. Refuse any that would have no effect."""
    for name in (flag.partition("=")[0] for flag in flags if flag.startswith("--")):
        if name in _VARIED:
            raise CannotRun(f"the search varies {name}: narrow it as in {_VARIED[name]}")
        if name not in PASSED_ON:
            raise CannotRun(f"{name} cannot be passed on; only these can: {', '.join(PASSED_ON)}")
    try:
        with redirect_stderr(io.StringIO()) as printed:
            return driver.parser().parse_args(["--model-path=", *flags])
    except SystemExit:
        reason = printed.getvalue().rpartition("error: ")[2].strip()
        raise CannotRun(f"SGLang does not take these flags: {reason}") from None
