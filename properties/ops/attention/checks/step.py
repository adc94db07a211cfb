"""Run one step, and hold it to what every step promises: exact writes, and nothing else changed."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kvgate.core.memory import GUARDED
from kvgate.core.verdict import Failure
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.judge.judgement import Judgement, evidence
from kvgate.properties.memory.buffers import Change
from kvgate.reference import fp8, layouts
from kvgate.reference.layouts import Part

from ..case import Case
from ..inputs.build import build
from ..judge.bounds import in_blocks, nearest_meaning
from ..judge.judge import Observed, judge
from ..memory.placed import LastingCache, PlacedBatch
from ..problem import Problem, Sequence
from .written import Writes

Rows = dict[Part, Tensor]

# Workers take turns at a GPU, so it judges faster than a CPU only sequences with many scores.
_SCORES_FOR_A_GPU = 2**20  # in a sequence, on average


class Step:
    output: Tensor  # on the CPU, without the padding rows
    lse: Tensor | None = None

    def __init__(
        self,
        tested: BackendUnderTest,
        case: Case,
        problem: Problem | None = None,
        lasting: LastingCache | None = None,
    ) -> None:
        self.tested, self.case, self.capabilities = tested, case, tested.capabilities
        self.problem, layout = problem or build(case), self.capabilities.layout_of(case)
        placed, guard_pages = self.capabilities.as_placed(case), tested.backend.guard_pages
        self.placed = PlacedBatch(placed, self.problem, layout, tested.device, lasting, guard_pages)
        self.writes = Writes(self.placed)
        self.failures: list[Failure] = []
        self.beside: Callable[[], None] = lambda: None  # started just before each call
        self.history: list[Rows] | None = None  # the contexts' meaning, if earlier steps wrote them

    def run(self, attend: bool = True) -> "Step":
        backend, batch = self.tested.backend, self.placed.batch
        if self.capabilities.forward_writes_cache:
            return self.run_fused(self.update_and_forward, attend)
        self.watch("update_cache", lambda: backend.update_cache(batch), writes=True, attends=False)
        if attend:
            self.watch("forward", lambda: backend.forward(batch), writes=False, attends=True)
        return self

    def update_and_forward(self) -> Any:
        self.tested.backend.update_cache(self.placed.batch)
        return self.tested.backend.forward(self.placed.batch)

    def run_fused(self, function: Callable[[], Any], attend: bool = True) -> "Step":
        """For a call that both writes and attends."""
        self.watch("the step", function, writes=True, attends=attend)
        return self

    def call(self, function: Callable[[], Any]) -> Any:
        GUARDED.clear()
        GUARDED.update({b.memory.data_ptr(): b.between_guards for b in self.placed.buffers})
        for buffer in self.placed.buffers:
            buffer.push()
        self.beside()
        try:
            returned = self.tested.call(self.case, function)
        except Stopped as stop:
            stop.earlier = self.failures
            raise
        except Inconclusive:
            if self.failures:  # what the write got wrong stands, though attention did not run
                raise Stopped(self.failures[-1], self.failures[:-1]) from None
            raise
        finally:
            GUARDED.clear()
        for buffer in self.placed.buffers:
            buffer.pull()
        if self.tested.device != "cpu":
            torch.cuda.synchronize()
        return returned

    def watch(
        self,
        phase: str,
        function: Callable[[], Any],
        writes: bool = False,
        attends: bool = False,
        collect: Callable[[Any], None] = lambda returned: None,
    ) -> None:
        """What may change is put back afterwards, so that any difference left is a fault.

        `collect` takes, and puts back, whatever else the call was meant to change.
        """
        placed = self.placed
        if writes:
            self.writes.before()
        blank = placed.tensors["output"].clone()
        for buffer in placed.buffers:
            buffer.remember()

        on_stream = attends and self.tested.device != "cpu"
        returned = self.call((lambda: self._at_once(function())) if on_stream else function)

        collect(returned)
        if attends:
            self.take(returned)
        if attends or phase == "the step":
            placed.tensors["output"].copy_(blank)
        if writes:
            self.writes.lift()
        changes = [change for buffer in placed.buffers if (change := buffer.undo_change())]
        self.failures += [self._blame(phase, change) for change in changes]
        if writes:
            self.failures += self.writes.judge()
        self.tested.after_call(self)
        if attends and writes and any(f.code.endswith("-write") for f in self.failures):
            # The output was fed by a bad cache.
            raise Stopped(self.failures[-1], self.failures[:-1])

    def _at_once(self, returned: Any) -> Any:
        """The results as the stream's next kernel sees them, with no wait for other streams."""
        parts = list(returned) if isinstance(returned, tuple | list) else [returned]
        if parts and parts[0] is None:
            parts[0] = self.placed.batch.output
        return [x.clone() if isinstance(x, Tensor) else x for x in parts]

    def take(self, returned: Any) -> None:
        """Keep what attention returned, as this step's output and LSE."""
        like, tokens = self.placed.tensors["output"], self.case.tokens
        self.output, self.lse = self.results(returned, like, tokens)

    def results(
        self, returned: Any, like: Tensor, tokens: int, method: str = "forward"
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the LSE in what a backend returned, on the CPU and without padding."""
        parts = list(returned) if isinstance(returned, tuple | list) else [returned]
        wanted = [("output", like.shape, like.dtype)]
        if "lse" in self.capabilities.features:
            wanted.append(("lse", like.shape[:2], torch.float32))
        if not len(wanted) <= len(parts) <= 2:
            what = 'return (output, lse) if it declares "lse", and otherwise the output'
            raise Stopped(Failure("bad-return", f"{method} must {what}"), self.failures)
        del parts[len(wanted) :]  # an LSE that is not declared is not judged
        if parts[0] is None:
            parts[0] = like
        for x, (name, shape, dtype) in zip(parts, wanted, strict=True):
            shapes = shape, (tokens, *shape[1:])
            if not isinstance(x, Tensor) or x.dtype != dtype or x.shape not in shapes:
                got = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
                message = f"{method} returned {got} as its {name}, not {dtype} {list(shape)}"
                raise Stopped(Failure("bad-return", message), self.failures)
        output, *rest = (x.detach()[:tokens].to("cpu", copy=True) for x in parts)
        return output, rest[0].double() if rest else None

    def result_of(
        self, method: str, dtypes: tuple[torch.dtype, ...], width: int, or_wider: bool = False
    ) -> Tensor:
        """Call an operation that changes nothing, and returns a row for each token."""
        returned: list[Any] = []

        def keep(x: Any) -> None:
            returned.append(x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x)

        operation, tokens = getattr(self.tested.backend, method), self.case.tokens
        self.watch(method, lambda: operation(self.placed.batch), collect=keep)
        (x,) = returned
        rows = isinstance(x, Tensor) and x.dtype in dtypes and x.ndim == 2 and len(x) >= tokens
        if rows and (x.shape[1] == width or (or_wider and x.shape[1] > width)):
            return x[:tokens]
        got = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        message = f"{method} returned {got}, not {dtypes[0]} {[tokens, width]}"
        raise Stopped(Failure("bad-return", message), self.failures)

    def evidence(self, wrong_answer: str, fails: Tensor, is_right: Tensor) -> Judgement:
        """Return the step's failures so far, and whether a plainly wrong answer was ruled out.

        The tensors have one entry for each token, as `judgement.evidence` describes.
        """
        result = evidence(wrong_answer, fails, is_right, [q for q, _ in self.case.seqs])
        result.failures = list(self.failures)
        return result

    @property
    def attended(self) -> bool:
        return hasattr(self, "output")

    def judge(self) -> Judgement:
        """What the step got wrong in memory, and then in its output."""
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
        return Observed(self.stored, self.output, self.capabilities.precision, self.lse)

    @property
    def returned(self) -> Tensor:
        """The output in float64, with fp8 codes taken at their face value."""
        return fp8.dequantize(self.output, self.problem.output_scale or 1.0)

    def _blame(self, phase: str, change: Change) -> Failure:
        name, index, offset = change
        scales = name in ("k_scale", "v_scale") and self.case.scaling == "token_head"
        code = "stray-write" if phase != "forward" and ("cache" in name or scales) else None
        if index is None:
            message = f"{phase} wrote outside `{name}`, {offset:,} elements from its start"
            return Failure(code or "out-of-bounds", message)
        if "cache" not in name:
            return Failure(code or "modified-input", f"{phase} changed {name}{list(index)}")
        part: Part = "key" if name == "key_cache" else "value"
        at = dict(zip(layouts.AXES[self.placed.layout][part], index, strict=True))
        slot = at.get("S", 0) * self.placed.caches[part].cells.shape[2] + at["s"]
        where = f"page {at['p']:,}, offset {slot}, head {at['h']} of {name}"
        if self.case.row_format and self.case.row_format.scales_apart:
            byte = offset - at["p"] * self.placed.tensors[name].stride(0)
            where = f"page {at['p']:,}, byte {byte:,} of {name}"
        if code is None:
            message = f"forward changed {where} without forward_writes_cache"
            return Failure("modified-input", message)
        why = "pairs" if phase == "copy_pages" else "slot_mapping"
        why = "another layer owns" if self.case.shares_cache else f"{why} does not name"
        return Failure(code, f"{phase} changed {where}, which {why}")

    @cached_property
    def cached(self) -> list[Rows]:
        """What the cache means for each sequence after the write.

        Unless it is rounded, or an earlier step wrote it, that is the problem's own numbers.
        """
        case, placed = self.case, self.placed
        if not (case.quantized or self.history):
            return [{p: getattr(s, p) for p in placed.channels} for s in self.problem.sequences]
        result: list[Rows] = [{} for _ in case.seqs]
        for part in placed.channels:
            # At a tie, whichever neighbour the backend chose.
            chosen = case.quantized and not case.shares_cache
            if chosen:
                held = torch.zeros_like(placed.new[part], dtype=torch.float64)
                held[self.writes.rows] = placed.codecs[part].meaning(self.writes.held[part])
            for seq, sequence in enumerate(self.problem.sequences):
                context, first = case.context(seq), placed.first_rows[seq]
                meaning = result[seq][part] = placed.codecs[part].through_the_cache(
                    getattr(sequence, part)
                )
                if chosen:
                    meaning[context:] = held[first : first + len(meaning) - context]
                if self.history:
                    meaning[:context] = self.history[seq][part]
        return result

    @cached_property
    def stored(self) -> Problem:
        """The problem as attention must see it: through the cache's rounding.

        A backend with `reads_new_kv` may take a sequence's new tokens from `key` and `value`, or
        from the cache. Both are right, so each sequence is held to the reading that is nearer to
        its output.
        """
        case, sequences, start = self.case, [], 0
        may_read_new = self.capabilities.reads_new_kv and case.quantized and not case.shares_cache
        for seq, (given, rows) in enumerate(zip(self.problem.sequences, self.cached, strict=True)):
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
        output = nearest_meaning(self.output[tokens], self.problem.output_scale, truth)
        return float((output - truth).norm())
