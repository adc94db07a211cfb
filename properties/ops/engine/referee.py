"""Judge an engine's steps one by one, against each request's own text.

Nothing that the cache holds is taken as true. So a wrong prefix hit, a lost write and a page that
was freed too soon all fail, as does a kernel that reads the right pages wrongly.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from kvgate.core.verdict import Diagnosis, Failure, Row
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference.attention import Options
from kvgate.reference.layouts import PARTS

from ..attention.judge.judge import Observed, judge
from ..attention.problem import Problem, Sequence
from .backend import Capabilities, Workload
from .diagnosis import WrongRow
from .events import Log
from .leeway import leeway
from .model import Chunk, Step

_IDLE_STEPS = 20  # Even a pipelined engine runs the model, or answers, within this many steps.


@dataclass(frozen=True, eq=False)
class _OneRequest(Problem):
    def name(self, row: Row) -> str:
        return f"token {self.sequences[0].first_query + row.query:,}, head {row.head}"


class Referee:
    """Judges the steps that it is shown in turn, up to the first one that is wrong."""

    def __init__(self, workload: Workload, capabilities: Capabilities) -> None:
        self._case, self._model = workload.case, workload.model
        self._precision = capabilities.precision
        self._allowed = leeway(workload.case, capabilities)
        self._runs_after_abort = Counter[int]()  # by request
        self._preempted: set[int] = set()
        self._log = Log(workload)
        self._last_run = self._last_answer = 0  # the numbers of steps
        self.result = Judgement(events=self._log.events)
        self.wrong_row: WrongRow | None = None

    def diagnosis(self) -> Diagnosis:
        if self.wrong_row:
            return self.wrong_row.diagnosis()
        return Diagnosis(self.result.failures[0].code) if self.result.failures else Diagnosis()

    def see(self, number: int, step: Step) -> None:
        self._preempted.update(step.preempted)
        self._check_inputs(number, step)
        if self.result.failures:  # The log and the oracle need positions that make sense.
            return
        self._log.add(number, step)
        for check in (self._check_outputs, self._check_answers, self._check_progress):
            if not self.result.failures:
                check(number, step)

    def finish(self) -> None:
        """Note that the engine says it has nothing left to do."""
        for number, request in enumerate(self._model.requests):
            got, wanted = len(self._log.answers.get(number, ())), len(request.answer)
            if got < wanted and request.aborted is None:
                self._fail("wrong-answer", f"request {number} got {got} of its {wanted} tokens")
                return

    def _fail(self, code: str, message: str) -> None:
        self.result.failures.append(Failure(code, message))

    def _check_inputs(self, number: int, step: Step) -> None:
        for chunk in step.chunks:
            if problem := self._wrong_input(number, chunk):
                self._fail("wrong-input", f"step {number}, request {chunk.request}: {problem}")
                return

    def _wrong_input(self, step: int, chunk: Chunk) -> str | None:
        request, first = self._model.requests[chunk.request], chunk.positions[0]
        end = first + len(chunk.tokens)
        if request.aborted is not None and step >= request.aborted and self._counts(chunk):
            self._runs_after_abort[chunk.request] += 1
        if self._runs_after_abort[chunk.request] > self._allowed.runs_after_abort:
            return f"the model still ran for it, though it was aborted at step {request.aborted}"
        if first < 0 or end > self._allowed.length or chunk.positions != [*range(first, end)]:
            return f"the model was given the positions {chunk.positions}"
        # Any token may be a draft, except those of the prompt and the first of the chunk.
        certain = max(len(request.prompt), first + 1, end - self._case.drafts)
        rows = zip(chunk.positions, chunk.tokens, request.text(certain)[first:], strict=False)
        for position, given, right in rows:
            if given != right:
                return f"the model was given {given} as token {position:,}, not {right}"
        return None

    def _counts(self, chunk: Chunk) -> bool:
        """Return whether a chunk uses up one of the runs that an aborted request is allowed.

        A preempted request has no result to read until it has computed all its tokens again.
        """
        if not (chunk.request in self._preempted and self._allowed.runs_after_abort):
            return True
        answer = self._log.answers.get(chunk.request, ())
        last_known = len(self._model.requests[chunk.request].prompt) + len(answer) - 1
        return chunk.positions[-1] >= last_known

    def _check_outputs(self, number: int, step: Step) -> None:
        for layer, call in enumerate(step.layers):
            for chunk, table in zip(step.chunks, call.tables, strict=True):
                histories = self._model.histories(chunk)
                problem = self._problem(layer, histories, len(chunk.tokens))
                observed = Observed(problem, call.output[chunk.rows], self._precision)
                judged = judge(*observed)
                if judged.failures:
                    failure, place = judged.failures[0], f"layer {layer}, request {chunk.request}"
                    message = failure.message.removeprefix("in sequence 0, ")
                    message = f"step {number}, {place}, {message}"
                    self.result.failures.append(replace(failure, message=message, row=None))
                    case, writes = self._case.attention_case(layer), self._log.writes[layer]
                    case = case.but(page_size=call.page_size)
                    self.wrong_row = WrongRow(
                        observed, case, failure, histories, table, writes, call.free_pages
                    )
                    return
                self.result.include(judged)

    def _problem(self, layer: int, histories: list[int], queries: int) -> Problem:
        case, own = self._case, self._case.layers[layer]
        options = Options(
            scale=own.head_size**-0.5,
            window=own.window,
            chunk=own.chunk,
            softcap=own.softcap,
            alibi_slopes=self._model.by_head(layer, "alibi"),
            sinks=self._model.by_head(layer, "sinks"),
        )
        query, key, value = self._model.project(layer, histories)
        scales = {} if case.kv_dtype == "auto" else {x: torch.ones(own.kv_heads, 1) for x in PARTS}
        sequence = Sequence.whole(query[-queries:], key, value, options)
        return _OneRequest([sequence], case.dtype, kv_dtype=case.kv_dtype, cache_scales=scales)

    def _check_answers(self, number: int, step: Step) -> None:
        for request, answer in step.answers.items():
            if answer != (right := self._model.requests[request].answer)[: len(answer)]:
                message = f"step {number}, request {request} was answered {answer}, not {right}"
                self._fail("wrong-answer", message)
                return

    def _check_progress(self, number: int, step: Step) -> None:
        """Fail an engine that idles, or that computes every token anew and still answers none."""
        if step.chunks or step.answers:
            self._last_run = number
        if step.answers:
            self._last_answer = number
        last_arrival = max(request.arrives for request in self._model.requests)
        idle = number - max(self._last_run, last_arrival)
        unanswered = number - max(self._last_answer, last_arrival)
        if idle > _IDLE_STEPS or unanswered > _IDLE_STEPS + self._case.keys:
            message = (
                f"requests are waiting, but none has got a token since step {self._last_answer}"
            )
            self._fail("stalled", message)
