"""Load a Hugging Face model, and run it on one input."""

import math
import sys
import wave
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.core.rng import Stream

_TEXT = (
    "A paged cache keeps the keys of each request in small pages, and a table says which page "
    "holds which tokens. When a page is full, the next token opens a new one. "
)
_SHORTEST_PROMPT = 40  # tokens
_SECONDS, _RATE = 3, 16_000  # of the tone that a speech model hears
_POSITIONS = ("max_target_positions", "max_position_embeddings")
_CACHES = ("cache", "past_key_values")  # as newer and older versions of transformers call it
_UNLIMITED = 2**20  # tokens, for a model whose config has neither field


class Pretrained:
    def __init__(
        self, name: str, prompt: str | None, audio: str | None, tokens: int, page_size: int
    ) -> None:
        try:
            import transformers as hf
        except ImportError:
            raise CannotRun("kvgate model needs transformers: install kvgate[model]") from None
        hf.logging.set_verbosity_error()
        self._hf, self.name, self.tokens = hf, name, tokens
        self.step = 0  # the step that `run` has reached
        try:
            config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.kind = "encoder" if type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING else "decoder"
            if config.is_encoder_decoder:
                self.kind = "speech"
            auto = {"speech": hf.AutoModelForSpeechSeq2Seq, "encoder": hf.AutoModel}
            # Only safetensors: other checkpoints are pickles.
            self.module = auto.get(self.kind, hf.AutoModelForCausalLM).from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
            self._tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if self.kind == "speech":
                self._extract = hf.AutoFeatureExtractor.from_pretrained(
                    name, trust_remote_code=False
                )
                self._audio = _sound(audio) if audio else _tone(pitch=200)
        except (OSError, ValueError, KeyError, EOFError, wave.Error) as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise CannotRun(f"cannot load {name}: {reason}") from None
        if prompt and self.kind == "speech":
            raise CannotRun(f"--prompt is for a text model, and {name} takes --audio")
        if audio and self.kind != "speech":
            raise CannotRun(f"--audio is for a speech model, and {name} takes --prompt")
        self._stock = self.module.config._attn_implementation
        self._text = config.get_text_config(decoder=True)
        limits = (getattr(self._text, field, None) for field in _POSITIONS)
        self.most_tokens = next(filter(None, limits), _UNLIMITED)
        room = self.most_tokens - tokens
        if self.kind == "encoder":  # RoBERTa and its kin keep two of their positions for padding
            room = self.most_tokens = self.most_tokens - 2
        if self.kind == "speech":
            self._prompt = [config.decoder_start_token_id]
        elif prompt:
            self._prompt = self._tokenizer(prompt).input_ids
        else:  # the default prompt ends just before a page does
            length = math.ceil(_SHORTEST_PROMPT / page_size) * page_size - min(2, tokens // 2)
            text = _TEXT * (1 + length // 20)
            self._prompt = self._tokenizer(text).input_ids[: max(1, min(length, room))]
        if not 0 < len(self._prompt) <= room:
            raise CannotRun(
                f"the prompt has {len(self._prompt)} tokens, and {name} has room for "
                f"{self.most_tokens}, of which --tokens takes {self.most_tokens - room}"
            )

    def run(
        self, attention: Callable[..., Any] | None, forced: list[int] | None = None
    ) -> tuple[Tensor, list[int]]:
        """Return each step's logits and its greedy token. An encoder gives its hidden states.

        The `forced` tokens, if any, are fed back in their place, so that two runs stay comparable.
        """
        if attention:
            self._hf.AttentionInterface.register("kvgate", attention)
        self.module.set_attn_implementation("kvgate" if attention else self._stock)
        self.step = 0
        if self.kind == "encoder":
            return self.module(torch.tensor([self._prompt])).last_hidden_state, []
        ids, logits, name = self._prompt, list[Tensor](), "input_ids"
        state: dict[str, Any] = {}  # the model makes its own cache, which may hold recurrent states
        if self.kind == "speech":
            encoded = self.module.get_encoder()(self._features(self._audio))
            name, state = "decoder_input_ids", {"encoder_outputs": encoded}
        for step in range(self.tokens):
            self.step = step
            output = self.module(**{name: torch.tensor([ids])}, **state, use_cache=True)
            logits.append(output.logits[0, -1])
            if not (field := next((each for each in _CACHES if each in output), None)):
                raise CannotRun(f"{self.name} returns no KV cache, so it cannot be served from one")
            state[field] = output[field]
            ids = [forced[step] if forced else int(logits[-1].argmax())]
        return torch.stack(logits), [int(each.argmax()) for each in logits]

    def watch(self, length: int, seed: int, record: Callable[..., None]) -> None:
        """Run the stock model on random tokens. `record` gets each call's module, Q, K and V."""
        hf = self._hf

        def watched(module: Any, *given: Any, **more: Any) -> Any:
            record(module, *given[:3])
            # Each model's file has an eager attention of its own.
            eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
            return hf.AttentionInterface().get(self._stock, eager)(module, *given, **more)

        hf.AttentionInterface.register("kvgate_watched", watched)
        masks = hf.AttentionMaskInterface
        masks.register("kvgate_watched", masks()[self._stock])
        self.module.set_attn_implementation("kvgate_watched")
        ids = torch.tensor([self._random_tokens(length, seed)])
        if self.kind == "speech":
            features = self._features(_tone(pitch=300 + 100 * seed))
            self.module.base_model(features, decoder_input_ids=ids, use_cache=False)
        else:
            self.module.base_model(ids)

    def _random_tokens(self, length: int, seed: int) -> list[int]:
        """Return random tokens. In a repeated text, a key from the wrong place could look right."""
        vocabulary = np.arange(min(len(self._tokenizer), self._text.vocab_size))
        ordinary = np.setdiff1d(vocabulary, self._tokenizer.all_special_ids)
        # Models lean on the special token that a prompt begins with.
        first = [] if self._prompt[0] in ordinary else [self._prompt[0]]
        drawn = ordinary[Stream(seed, "tokens").integers(len(ordinary), length - len(first))]
        return [*first, *drawn.tolist()]

    def _features(self, sound: np.ndarray) -> Tensor:
        return self._extract(sound, sampling_rate=_RATE, return_tensors="pt").input_features

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))


def _tone(pitch: int) -> np.ndarray:
    """Return a tone that rises from this many hertz."""
    t = np.arange(_SECONDS * _RATE) / _RATE
    return 0.3 * np.sin(2 * np.pi * (pitch + 150 * t) * t)


def _sound(path: str) -> np.ndarray:
    """Return the first 30 s of a WAV file."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise ValueError(f"{path} must hold 16-bit samples")
        rate, channels = file.getframerate(), file.getnchannels()
        samples = np.frombuffer(file.readframes(30 * rate), "<i2").reshape(-1, channels).mean(1)
    wanted = np.arange(0, len(samples), rate / _RATE)
    return np.interp(wanted, np.arange(len(samples)), samples / 2**15)
