"""Wrap SGLang's whole engine as a target."""

import importlib
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from typing import Any

from kvgate.core.errors import described
from kvgate.engines import driving
from kvgate.engines.sglang.posed_step import on_the_posed_gpu
from kvgate.engines.sglang.startup import SGLANG
from kvgate.engines.sglang.target import SglangTarget
from kvgate.engines.sglang.whole import client, drafter, driver, flags, tap, tiny_model
from kvgate.properties.checks.tested import Inconclusive
from kvgate.properties.ops.engine import inputs, script
from kvgate.properties.ops.engine.backend import Backend, Capabilities, Workload
from kvgate.properties.ops.engine.case import ENGINE_FEATURES, Case
from kvgate.properties.ops.engine.model import Step

# The scheduler imports these for images, for other servers and for HTTP. They cannot be imported
# over the blanks of the packages that they need.
_UNUSED = ("managers.multimodal_processor", "disaggregation.common.conn", "entrypoints.v1_loads")
_LAYER_FEATURES = {"window", "softcap", "sinks", "kv_sharing"}  # the ones that the tiny model has


class SglangEngine(Backend):
    slow_to_load = True

    def __init__(self, given: list[str]) -> None:
        SGLANG.blanks.force(*(f"sglang.srt.{name}" for name in _UNUSED))
        for module in ("srt.managers.scheduler", "srt.speculative.ngram_worker"):
            SGLANG.with_blanks_for_missing(partial(SGLANG.module, module))
        self._on_a_cpu = importlib.import_module(f"{__package__}.on_a_cpu")
        parsed = flags.parsed(given)
        name = parsed.attention_backend or "triton"
        self._flags = given if parsed.attention_backend else [*given, f"--attention-backend={name}"]
        self._has_one_pool = parsed.disable_hybrid_swa_memory
        c = SglangTarget(name).capabilities
        self.capabilities = Capabilities(
            dtypes={*c.dtypes} & {"float16", "bfloat16"},
            kv_dtypes={*c.kv_dtypes} & {*Case.VALUES["kv_dtype"]},
            page_sizes=(1, 16, 32),
            features={*ENGINE_FEATURES, *_LAYER_FEATURES & {*c.features}},
            precision=c.precision,
            sessions=False,
            graph_modes=("decodes",),
            whole_page_chunks=True,
            two_pools=True,
            room_after_prompt=7,  # SGLang rejects a prompt that leaves less.
            admits_with_headroom=True,
            frees_behind_windows="never" if self._has_one_pool else "beside full layers",
            late_aborts=True,
            drafts_past_the_end=True,
        )
        with SGLANG.importing():  # SGLang imports much of itself only as it first starts.
            trial = self._start(inputs.build(Case(seqs=[(1, 1)], prefix_caching=True)))
            tree = type(trial.tree_cache.tree_core).__name__
        self.notes = [f"the engine's attention backend is {name}, and its radix tree is {tree}"]
        self.stand_ins = [
            *SGLANG.replaced_parts(),
            "the model, by SGLang's attention layers with known numbers, short windows, few heads",
            "the tokenizer manager and the scheduler's sockets, by a client in the same process",
            "the process groups, by groups of one that send nothing",
            "the compiled corpus of n-grams, by one that drafts a single chain",
            "the thresholds for freeing behind a window and for reserving an answer, by short ones",
            *(self._on_a_cpu.STAND_INS if SGLANG.posed else ()),
        ]

    def unsupported(self, case: Case) -> str | None:
        if self._has_one_pool and len({(x.kv_heads, x.head_size) for x in case.layers}) > 1:
            return "with --disable-hybrid-swa-memory, all layers must have heads of one shape"
        return None

    def serve(self, workload: Workload) -> Iterator[Step]:
        try:
            scheduler = self._start(workload)
        except (ValueError, NotImplementedError) as error:
            reason = described(error)
            raise Inconclusive(f"SGLang does not start with these settings: {reason}") from None
        if fields := flags.overridden(workload.case, scheduler):
            raise Inconclusive(f"SGLang overrides the case's {fields[0]} for this backend")
        steps = driver.serve(scheduler, workload.model)
        yield from driving.each_within(self._within_the_engine, steps)

    def _start(self, workload: Workload) -> Any:
        given = [*flags.of_case(workload.case), *self._flags, f"--device={SGLANG.device.type}"]
        progress_bars = redirect_stderr(io.StringIO())
        with self._within_the_engine(), driving.without_collecting(), progress_bars:
            scheduler = driver.start(workload.model, given)
        if SGLANG.posed:
            self._on_a_cpu.verify_as_on_a_gpu(scheduler)
        return scheduler

    @contextmanager
    def _within_the_engine(self) -> Iterator[None]:
        with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)  # SGLang warns of each retraction.
            stack.enter_context(driving.refusing_what_cannot_be_driven(SGLANG))
            if SGLANG.posed:
                stack.enter_context(self._on_a_cpu.as_on_a_gpu())
                stack.enter_context(on_the_posed_gpu(SGLANG.posed))
            yield

    def program(self, workload: Workload) -> str:
        definitions = script.definitions(tiny_model, drafter, tap, client, driver)
        given = [*flags.of_case(workload.case), *self._flags]
        return script.program(definitions, SGLANG.label, given)
