"""A case of a whole engine: a tiny model, the engine's settings, and a trace of requests."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from kvgate.core import vocabulary
from kvgate.core.plural import count
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Move, Simplest, Trait

from ..attention.case import Case as AttentionCase
from . import shrinking
from .parts import LAYER_FEATURES, MOST_TOKENS, Count, Layer, RequestPlan, Size

HISTORY = "history"
MOST_REQUESTS, MOST_LAYERS = 64, 16
ENGINE_FEATURES = ("prefix_caching", "async_scheduling", "speculation", "cuda_graphs")


class Case(BaseCase):
    """One run of an engine, from its start until it has served every request.

    Each of `seqs` is a request: (tokens in its prompt, all the tokens that the model is given).
    The last token of an answer is never given to the model, so (40, 44) has an answer of five.
    """

    PROPERTIES = {HISTORY: "every token of a whole engine attends to its own request's history"}
    VALUES = {
        "dtype": vocabulary.DTYPES,
        "kv_dtype": ("auto", "float8_e4m3fn", "float8_e4m3fnuz"),
        "page_size": (16, 32, 48),
    }
    HAZARDS = {}
    LENGTH_TRAITS = ("sequences", "answers", "arrivals", "many keys", "many queries")
    SHRINK_SECONDS = 120.0

    layers: tuple[Layer, ...] = (Layer(),)
    requests: tuple[RequestPlan, ...] = ()  # one for each of `seqs`, or none if all are plain

    kv_dtype: str = "auto"
    page_size: Annotated[int, Meta(ge=1, le=2**11)] = 16
    # The pool has this many pages more than the longest request needs. None is enough for all.
    spare_pages: Count | None = None
    spare_length: Count = 8  # The model takes this many tokens more than the longest request has.
    step_tokens: Annotated[int, Meta(ge=8, le=MOST_TOKENS)] | None = None  # the most in one step
    chunk_tokens: Size | None = None  # the most of one prompt in one step
    step_requests: Annotated[int, Meta(ge=1, le=8)] | None = None  # the most that run at once
    prefix_caching: bool = False
    async_scheduling: bool = False
    drafts: Annotated[int, Meta(ge=0, le=7)] = 0  # speculative tokens for each request in a step
    cuda_graphs: Literal["decodes", "all"] | None = None  # the steps that replay a graph

    def problems(self) -> Iterator[str]:
        if not all(1 <= prompt <= tokens for prompt, tokens in self.seqs):
            yield "seqs: a request is [prompt, prompt + answer - 1], and both have a token or more"
        yield from super().problems()
        if len(self.seqs) > MOST_REQUESTS or self.max_seq_len > MOST_TOKENS:
            yield f"seqs lists at most {MOST_REQUESTS} requests of at most {MOST_TOKENS:,} tokens"
        if self.requests and len(self.requests) != len(self.seqs):
            yield "requests must have one entry for each of seqs"
        else:
            for number in range(len(self.seqs)):
                yield from (f"request {number} {x}" for x in self._problems_of_request(number))
        if not 1 <= len(self.layers) <= MOST_LAYERS:
            yield f"layers must list 1 to {MOST_LAYERS} layers"
        for number, layer in enumerate(self.layers):
            if layer.window and layer.chunk:
                yield f"layer {number} has both a window and chunks"
            if self.owner_of(number) is None:
                yield f"layer {number} shares a cache, but no earlier layer is like it"
        if self.padding:
            yield "padding does not apply: an engine pads its own steps"

    def _problems_of_request(self, number: int) -> Iterator[str]:
        plan = self.plans[number]
        if (plan.branch_at or plan.rejoins) and not plan.branch:
            yield "needs a branch, or else its branch_at and rejoins mean nothing"
        if not plan.resumes:
            return
        if number == 0:
            yield "cannot resume, as no request comes before it"
        elif self.seqs[number][0] <= self.seqs[number - 1][1]:
            yield "resumes, so its prompt must extend the request before it"
        elif self.plans[number - 1].aborted_after:
            yield "cannot resume a request that is aborted"
        if plan.salt or plan.priority or plan.aborted_after:
            yield "resumes, so it takes no salt, no priority and no abort"

    def plain_fields(self) -> dict[str, Any]:
        fields = super().plain_fields()
        parts = {name: fields[name] for name in ("layers", "requests") if name in fields}
        return fields | msgspec.to_builtins(parts)

    def without_step(self) -> Self:
        return super().without_step().but(requests=())

    # The requests.

    @property
    def plans(self) -> tuple[RequestPlan, ...]:
        return self.requests or (RequestPlan(),) * len(self.seqs)

    def with_plans(self, plans: Iterable[RequestPlan]) -> Self:
        plans = tuple(plans)
        return self.but(requests=plans if set(plans) - {RequestPlan()} else ())

    def with_requests(self, numbers: Sequence[int]) -> Self:
        """Return the case with only these of its requests."""
        fewer = self.but(seqs=[self.seqs[number] for number in numbers])
        return fewer.with_plans(self.plans[number] for number in numbers)

    # The model.

    def owner_of(self, layer: int) -> int | None:
        """Return the number of the layer whose keys this one reads, or None if there is none."""
        owner = replace(self.layers[layer], shares_cache=False)
        return max((n for n in range(layer + 1) if self.layers[n] == owner), default=None)

    def attention_case(self, layer: int) -> AttentionCase:
        fields = msgspec.structs.asdict(self.layers[layer])
        cache = {"dtype": self.dtype, "kv_dtype": self.kv_dtype, "page_size": self.page_size}
        return AttentionCase(property="accuracy", inputs="randn", **cache, **fields)

    @property
    def model_length(self) -> int:
        """The engine's limit on a request's prompt and answer together: `max_model_len`."""
        return self.max_seq_len + 1 + self.spare_length

    @property
    def room_after_prompt(self) -> int:
        """By how much the model's length exceeds the longest prompt."""
        return self.model_length - self.max_query_len

    # The features.

    @classmethod
    def feature_names(cls) -> list[str]:
        return [*ENGINE_FEATURES, *LAYER_FEATURES]

    @property
    def speculation(self) -> bool:
        return self.drafts > 0

    @property
    def features(self) -> frozenset[str]:
        used = {name for name in ENGINE_FEATURES if getattr(self, name)}
        for name, field in LAYER_FEATURES.items():
            if any(getattr(layer, field) for layer in self.layers):
                used.add(name)
        return frozenset(used)

    # What the case costs, and how it is described.

    @property
    def page_length(self) -> int:
        return self.page_size

    @property
    def effort(self) -> int:
        return len(self.layers) * (self.tokens + 20 * (self.keys - self.tokens + len(self.seqs)))

    def sizes(self) -> dict[str, int]:
        return {"requests": len(self.seqs), "tokens in a request": self.max_seq_len}

    def layer_words(self) -> list[str]:
        cache = [] if self.kv_dtype == "auto" else [f"{self.kv_dtype} cache"]
        layers = (f"layer {n} ({layer.words()})" for n, layer in enumerate(self.layers))
        return [self.dtype, *cache, f"page {self.page_size}", *layers]

    def step_words(self) -> list[str]:
        settings = [name for name in ("prefix_caching", "async_scheduling") if getattr(self, name)]
        limits = "step_tokens", "chunk_tokens", "step_requests", "spare_length"
        for name in ("drafts", "cuda_graphs", *limits):
            if getattr(self, name) != self.DEFAULTS[name]:
                settings.append(f"{name} {getattr(self, name)}")
        if self.spare_pages is not None:
            settings.append(count(self.spare_pages, "spare page"))
        requests = [self._request_text(number) for number in range(len(self.seqs))]
        return [*requests, *([", ".join(settings)] if settings else [])]

    def _request_text(self, number: int) -> str:
        (prompt, tokens), plan = self.seqs[number], self.plans[number]
        words = [f"request {number}: prompt of {prompt:,}", f"answer of {tokens - prompt + 1:,}"]
        if plan.branch:
            where = "only at token {:,}" if plan.rejoins else "from token {:,} on"
            words.append(f"has text {plan.branch} {where.format(plan.branch_at)}")
        if plan.resumes:
            words.append(f"streamed as the next turn of request {number - 1}")
        if plan.arrives:
            words.append(f"arrives at step {plan.arrives:,}")
        if plan.aborted_after:
            words.append(f"aborted at step {plan.arrives + plan.aborted_after:,}")
        if plan.stops:
            words.append("ends with a stop token")
        words += [f"{x} {getattr(plan, x)}" for x in ("salt", "priority") if getattr(plan, x)]
        return ", ".join(words)

    def size_text(self) -> str:
        return f"{count(len(self.seqs), 'request')} / {count(self.keys, 'token')}"

    # How the case shrinks.

    def traits(self, simplest: Simplest) -> Iterator[Trait]:
        return shrinking.traits(self, simplest)

    def contrasts(self, simplest: Simplest) -> Iterator[Trait]:
        return iter(())

    def moves(self) -> Sequence[Move]:
        return shrinking.MOVES
