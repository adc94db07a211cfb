"""Send a trace's requests to vLLM's engine, and gather their answers."""

import copy
from typing import Any

from kvgate.properties.ops.engine.model import STOP, Request


class Client:
    """Plays the users of a server. A request's number is its index in `requests`."""

    def __init__(self, engine: Any, requests: list[Request]) -> None:
        self._engine, self._requests = engine, requests
        self.numbers: dict[str, int] = {}  # the request that each of vLLM's own ids stands for now
        self._names: dict[int, str] = {}  # vLLM's id for each request; a session's turns share one
        self._answers: dict[int, list[int]] = {}
        self._finished: set[int] = set()

    @property
    def has_sent_all(self) -> bool:
        return len(self._names) == len(self._requests)

    def act(self, step: int) -> None:
        """Send and abort the requests that are due before this step."""
        for number, request in enumerate(self._requests):
            is_its_turn = not request.resumes or number - 1 in self._finished
            if number not in self._names and request.arrives <= step and is_its_turn:
                self._answers[number], self._names[number] = [], self._send(number, request)
                self.numbers[self._names[number]] = number
            if request.aborted == step:
                self._engine.abort_request([self._names[number]], internal=True)

    def _send(self, number: int, request: Request) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(
            max_tokens=request.token_limit(self._engine.model_config.max_model_len),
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
