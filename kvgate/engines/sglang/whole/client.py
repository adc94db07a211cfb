"""Send a trace's requests to SGLang's scheduler, and gather their answers."""

from array import array
from typing import Any

from kvgate.properties.ops.engine.model import STOP, VOCABULARY, Request


def name_of(number: int) -> str:
    """Return a request's id. All have one length, since an abort ends every id that it begins."""
    return f"{number:04}"


class Client:
    """Plays the users of a server and its tokenizer manager, in the scheduler's own messages."""

    def __init__(self, requests: list[Request], model_length: int) -> None:
        self._requests, self._model_length = requests, model_length
        self._has_priorities = any(request.priority for request in requests)
        self._answers: dict[int, list[int]] = {}

    @property
    def has_sent_all(self) -> bool:
        return len(self._answers) == len(self._requests)

    def messages(self, step: int) -> list[Any]:
        """Return the requests and the aborts that are due before this step."""
        from sglang.srt.managers.io_struct import AbortReq

        messages = []
        for number, request in enumerate(self._requests):
            if request.arrives == step:
                self._answers[number] = []
                messages.append(self._generation(number, request))
            if request.aborted == step:
                messages.append(AbortReq(rid=name_of(number)))
        return messages

    def _generation(self, number: int, request: Request) -> Any:
        from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
        from sglang.srt.sampling.sampling_params import SamplingParams

        sampling = SamplingParams(
            max_new_tokens=request.token_limit(self._model_length),
            temperature=0,
            stop_token_ids=[STOP],
        )
        sampling.normalize(None)
        sampling.verify(VOCABULARY)
        return TokenizedGenerateReqInput(
            rid=name_of(number),
            input_ids=array("q", request.prompt),
            sampling_params=sampling,
            cache_salt=str(request.salt) if request.salt else None,
            priority=request.priority if self._has_priorities else None,
            stream=True,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs")),
            **dict.fromkeys(("token_type_ids", "token_ids_logprob")),
        )

    def receive(self, messages: list[Any]) -> dict[int, list[int]]:
        """Return the answer so far of each request that these messages have tokens for."""
        from sglang.srt.managers.io_struct import BatchTokenIDOutput

        answers = {}
        for output in (each for each in messages if isinstance(each, BatchTokenIDOutput)):
            starts = output.output_ids_offsets
            for name, start, stop in zip(output.rids, starts[:-1], starts[1:], strict=True):
                number, tokens = int(name), output.output_ids_flat[start:stop]
                answers[number] = self._answers[number] = [*self._answers[number], *tokens]
        return answers
