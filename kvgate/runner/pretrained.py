"""Loading a Hugging Face model, and running it greedily on one input."""

import wave
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.core.errors import CannotRun

_TEXT = (
    "A paged cache keeps the keys of each request in small pages, and a table says which page "
    "holds which tokens. When a page is full, the next token opens a new one. "
)
_SHORTEST, _SECONDS, _RATE = 40, 3, 16_000


class Pretrained:
    def __init__(
        self, name: str, prompt: str | None, audio: str | None, tokens: int, page_size: int
    ) -> None:
        try:
            import transformers as hf
        except ImportError:
            raise CannotRun("kvgate model needs transformers: install kvgate[model]") from None
        hf.logging.set_verbosity_error()
        self._hf, self.tokens, self.position = hf, tokens, 0
        try:
            config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
            bidirectional = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING
            self.kind = (
                "speech" if config.is_encoder_decoder else "encoder" if bidirectional else "decoder"
            )
            auto = {"speech": hf.AutoModelForSpeechSeq2Seq, "encoder": hf.AutoModel}
            # Only safetensors: other checkpoints are pickles.
            self.module = auto.get(self.kind, hf.AutoModelForCausalLM).from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
            self._tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if self.kind == "speech":
                extract = hf.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
                self._features = extract(_sound(audio), sampling_rate=_RATE, return_tensors="pt")
        except (OSError, ValueError, KeyError, EOFError, wave.Error) as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise CannotRun(f"cannot load {name}: {reason}") from None
        self._stock = self.module.config._attn_implementation
        if self.kind == "speech":
            self._prompt = [config.decoder_start_token_id]
            return
        # Unless it is given, the prompt ends just before a page does.
        room = getattr(config, "max_position_embeddings", 2048) - tokens - 2
        length = -(-_SHORTEST // page_size) * page_size - min(2, tokens // 2)
        self._prompt = self._tokenizer(prompt or _TEXT * (1 + length // 20)).input_ids
        if prompt and len(self._prompt) > room:
            raise CannotRun(
                f"the prompt has {len(self._prompt)} tokens, and {name} has room for {room}"
            )
        self._prompt = self._prompt if prompt else self._prompt[: min(length, room)]

    def run(
        self, attention: Callable[..., Any] | None, forced: list[int] | None = None
    ) -> tuple[Tensor, list[int]]:
        """Each step's logits (an encoder's hidden states), and its greedy token.

        With `forced`, those tokens are fed back instead, so that two runs stay comparable.
        """
        if attention:
            self._hf.AttentionInterface.register("kvgate", attention)
        self.module.set_attn_implementation("kvgate" if attention else self._stock)
        if self.kind == "encoder":
            return self.module(torch.tensor([self._prompt])).last_hidden_state, []
        ids, logits, name = self._prompt, list[Tensor](), "input_ids"
        state: dict[str, Any] = {"past_key_values": self._hf.DynamicCache()}  # it never evicts
        if self.kind == "speech":
            encoded = self.module.get_encoder()(self._features.input_features)
            name, state = "decoder_input_ids", {"encoder_outputs": encoded}
        for step in range(self.tokens):
            self.position = len(self._prompt) + step
            output = self.module(**{name: torch.tensor([ids])}, **state, use_cache=True)
            logits.append(output.logits[0, -1])
            state["past_key_values"] = output.past_key_values
            ids = [forced[step] if forced else int(logits[-1].argmax())]
        return torch.stack(logits), [int(each.argmax()) for each in logits]

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))


def _sound(path: str | None) -> np.ndarray:
    """The first 30 s of a WAV file, or else a rising tone."""
    if path is None:
        t = np.arange(_SECONDS * _RATE) / _RATE
        return 0.3 * np.sin(2 * np.pi * (200 + 150 * t) * t)
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise ValueError(f"{path} must hold 16-bit samples")
        rate, channels = file.getframerate(), file.getnchannels()
        samples = np.frombuffer(file.readframes(30 * rate), "<i2").reshape(-1, channels).mean(1)
    wanted = np.arange(0, len(samples), rate / _RATE)
    return np.interp(wanted, np.arange(len(samples)), samples / 2**15)
