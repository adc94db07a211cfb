"""Run one step of attention, and check that its writes are exact and that nothing else changes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kvgate.properties.checks.call import Caller, ResultForm
from kvgate.properties.checks.tested import BackendUnderTest, Stopped
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference import fp8
from kvgate.reference.layouts import Part

from ..backend import reference_write
from ..batch import Batch
from ..case import Case
from ..inputs.build import build
from ..judge.bounds import dequantized_toward, in_blocks
from ..judge.judge import Observed, judge
from ..memory.placed import LastingCache, PlacedBatch
from ..problem import Problem, Sequence
from .written import Writes

Rows = dict[Part, Tensor]

# Workers share the GPU, so the oracle is faster there only above this many scores per sequence.
_SCORES_FOR_A_GPU = 2**20


def results_like(output: Tensor, tokens: int, capabilities: Any) -> dict[str, ResultForm]:
    """Return the form of an output like this one, and of its LSE if the backend declares that."""
    results = {"output": ResultForm(tuple(output.shape), (output.dtype,), tokens)}
    if "lse" in capabilities.features:
        results["lse"] = ResultForm(tuple(output.shape[:2]), (torch.float32,), tokens)
    return results


def written_batch(case: Case) -> Batch:
    """Return a case's batch after the oracle has written its cache, for others to run."""
    batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
    reference_write(batch, "nhd")
    return batch


def _as_list(returned: Any, batch: Batch) -> list[Any]:
    """Return a method's results as a list. A first result of None stands for `batch.output`."""
    parts = list(returned) if isinstance(returned, tuple | list) else [returned]
    if parts and parts[0] is None:
        parts[0] = batch.output
    return parts


class Step(Caller):
    case: Case
    output: Tensor  # on the CPU, without the padding rows
    lse: Tensor | None = None
    writes: Writes  # what the latest call wrote to the cache
    written: Judgement  # whether those writes were right
    history: list[Rows] | None = None  # each sequence's context, if earlier steps cached it

    def __init__(
        self,
        tested: BackendUnderTest,
        case: Case,
        problem: Problem | None = None,
        lasting: LastingCache | None = None,
    ) -> None:
        self.capabilities, self.problem = tested.capabilities, problem or build(case)
        placed, layout = self.capabilities.as_placed(case), self.capabilities.layout_of(case)
        guard_pages = tested.backend.guard_pages
        self.placed = PlacedBatch(placed, self.problem, layout, tested.device, lasting, guard_pages)
        super().__init__(tested, case, self.placed)

    def run(self, attend: bool = True) -> "Step":
        backend, batch = self.tested.backend, self.placed.batch
        if self.capabilities.forward_writes_cache:
            return self.run_fused(self.update_and_forward, attend)
        self._watch("update_cache", lambda: backend.update_cache(batch), writes=True, attends=False)
        if attend:
            self._watch("forward", lambda: backend.forward(batch), writes=False, attends=True)
        return self

    def write_as_the_oracle(self) -> None:
        """Write the step's tokens to the cache, without the backend."""
        self.writes = Writes(self.placed.host)
        reference_write(self.placed.host, self.placed.layout)
        self.writes.lift()
        self.writes.judge()

    def update_and_forward(self) -> Any:
        self.tested.backend.update_cache(self.placed.batch)
        return self.tested.backend.forward(self.placed.batch)

    def run_fused(self, function: Callable[[], Any], attend: bool = True) -> "Step":
        """Run a function that both writes and attends."""
        self._watch("the step", function, writes=True, attends=attend)
        return self

    def _watch(self, method: str, function: Callable[[], Any], writes: bool, attends: bool) -> None:
        output = self.placed.tensors["output"]
        blank = output.clone()
        if writes:
            self.writes = Writes(self.placed.host)

        def collect(returned: list[Any]) -> None:
            if attends:
                self.keep_results(returned)
            if method != "update_cache":
                output.copy_(blank)
            if writes:
                self.writes.lift()

        self.watch(method, lambda: self.at_once(_as_list(function(), self.placed.batch)), collect)
        if writes:
            self.written = self.writes.judge()
            self.failures += self.written.failures
        self.tested.after_call(self)
        if attends and writes and any(x.code.endswith("-write") for x in self.failures):
            raise Stopped(
                self.failures[-1], self.failures[:-1]
            )  # The output came from a bad cache.

    def keep_results(self, returned: Any, batch: Batch | None = None, device: str = "cpu") -> None:
        """Keep what `forward` returned as this step's output and LSE, without the padding rows."""
        batch = batch or self.placed.host
        tokens = batch.num_actual_tokens
        wanted = results_like(batch.output, tokens, self.capabilities)
        got = self.results("forward", _as_list(returned, batch), wanted, device)
        self.output = got["output"][:tokens]
        self.lse = got["lse"][:tokens].double() if "lse" in got else None

    @property
    def attended(self) -> bool:
        return hasattr(self, "output")

    def judge(self) -> Judgement:
        """Return the step's failures in memory, followed by those in its output."""
        case = self.case
        large = case.excerpt or case.scores > _SCORES_FOR_A_GPU * len(case.seqs)
        device = self.tested.device if large else "cpu"
        problem, output, precision, lse = self.observed
        if device != "cpu":
            problem, output = problem.to(device), output.to(device)
            lse = None if lse is None else lse.to(device)
        result = judge(problem, output, precision, lse)
        result.failures = self.failures + result.failures
        return result

    @property
    def observed(self) -> Observed:
        return Observed(self.stored_problem, self.output, self.capabilities.precision, self.lse)

    @property
    def returned(self) -> Tensor:
        """The output in float64, with any fp8 codes dequantised."""
        return fp8.dequantize(self.output, self.problem.output_scale or 1.0)

    @cached_property
    def cached_rows(self) -> list[Rows]:
        """Each sequence's keys and values as the cache holds them after the write, dequantised."""
        case, placed, sequences = self.case, self.placed, self.problem.sequences
        if not (case.quantized or self.history):
            return [{p: getattr(s, p) for p in placed.channels} for s in sequences]
        # A value halfway between two codes may round either way, so the backend's choice is used.
        backend_rounds = case.quantized and not (case.shares_cache or case.cached)
        result: list[Rows] = [{} for _ in case.seqs]
        for part, codec in placed.codecs.items():
            if backend_rounds:
                written = torch.zeros_like(placed.new[part], dtype=torch.float64)
                written[self.writes.rows] = codec.dequantized(self.writes.held[part])
            for seq, sequence in enumerate(sequences):
                context, first = case.context(seq), placed.first_rows[seq]
                rows = result[seq][part] = codec.through_the_cache(getattr(sequence, part))
                if backend_rounds:
                    rows[context:] = written[first : first + len(rows) - context]
                if self.history:
                    rows[:context] = self.history[seq][part]
        return result

    @cached_property
    def stored_problem(self) -> Problem:
        """The problem that attention must solve, with its numbers as the cache rounded them.

        A backend with `reads_new_kv` may take a sequence's new tokens from `key` and `value`, or
        from the cache. Both are right, so each sequence is held to the reading that is nearer to
        its output.
        """
        case, sequences, start = self.case, [], 0
        may_read_new = self.capabilities.reads_new_kv and case.quantized and not case.shares_cache
        for seq, given in enumerate(self.problem.sequences):
            rows = self.cached_rows[seq]
            sequence, end = self._with_rows(given, rows), start + len(given.query)
            if may_read_new and self.attended and end > start:
                cut = case.context(seq)
                new = {p: torch.cat([x[:cut], getattr(given, p)[cut:]]) for p, x in rows.items()}
                distance = partial(self._distance, slice(start, end))
                sequence = min(self._with_rows(given, new), sequence, key=distance)
            sequences.append(sequence)
            start = end
        return replace(self.problem, sequences=sequences)

    def _with_rows(self, sequence: Sequence, rows: Rows) -> Sequence:
        query, key = sequence.query, rows["key"]
        if (scale := self.problem.q_scale) is not None:
            query = fp8.dequantize(fp8.quantize(query, torch.float8_e4m3fn, scale), scale)
        value = key[..., : self.case.value_channels] if self.case.latent else rows["value"]
        return replace(sequence, query=query, key=key, value=value)

    def _distance(self, tokens: slice, sequence: Sequence) -> float:
        """Return how far these rows of the output are from the oracle's answer for a sequence."""
        alone = replace(self.problem, sequences=[sequence])
        (truth,) = in_blocks(alone, lambda block: (block.attend().output,))
        output = dequantized_toward(self.output[tokens], self.problem.output_scale, truth)
        return float((output - truth).norm())
