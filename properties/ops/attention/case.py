"""A case of attention: the plain values from which one step's tensors are rebuilt."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta, to_builtins

from kvgate.core import vocabulary
from kvgate.core.plural import count
from kvgate.core.sizes import allows
from kvgate.properties.formats.row_formats import as_plain, format_from
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.record import one_of
from kvgate.properties.spec.shrinking import Move, Simplest, Trait
from kvgate.reference.formats import RowFormat

from . import rules, script, traits
from .excerpt import Excerpt
from .features import CASE_FEATURES, FEATURES, RARE_FEATURES
from .features.base import Feature
from .hazards import HAZARDS
from .script import Attend
from .sweep import Sweep

Reach = Annotated[int, Meta(ge=1, le=2**30)]
HeadSize = Annotated[int, Meta(ge=1, le=1024)]
Factor = Annotated[float, Meta(ge=2**-20, le=2**20)]

# These properties run one step and judge its output. They differ only in the cases that they draw.
AGAINST_THE_ORACLE = {
    "visibility": "each query reads exactly its own keys, once",
    "needles": "a query that matches one key returns that key's value",
    "accuracy": "errors on dense inputs are no more than rounding explains",
    "extremes": "very large and very small numbers are handled",
    "poison": "NaN in memory that no query owns never reaches the output",
    "addressing": "page ids past 2^16 and offsets past 2^31 are reached",
    "immutability": "inputs are not modified, whatever their strides",
    "encoder": "encoder attention never touches the cache",
    "serving_sizes": "the layers and the batches that servers run are right, however large",
}
_STALE_INPUTS = ("query", "key", "value")


class Case(BaseCase):
    """One step of one attention layer, as plain values. `Backend.unsupported` receives these.

    Besides the fields below, it has those that every operation's case has: `property`, `dtype`,
    `seqs`, `padding`, `hazards`, `seed`, `autotune`, `guard_at_start` and `history`. A field out of
    its range, or a combination that means nothing, raises a `ValueError`.
    """

    PROPERTIES = AGAINST_THE_ORACLE | {
        "reuse": "new lengths in the same buffers, or in a captured graph, are obeyed",
        "new_values": "new numbers in the same buffers are read, in the order of the stream",
        "repeat": "a second run gives the same answer",
        "placement": "the answer does not depend on which pages are used",
        "page_size": "the answer does not depend on the page size",
        "neighbours": "the answer does not depend on the rest of the batch",
        "chunking": "a prefill in two chunks equals one in a single step",
        "split_merge": "two ranges of keys, merged by their LSE, equal the whole",
        "life_cycle": "one cache stays right while requests come, grow, fork and go",
        "fused_step": "one call that writes and attends equals the two calls apart",
        "plan": "one plan serves every layer and every replay, on dirty scratch memory",
    }
    VALUES = {
        "attn_type": vocabulary.ATTN_TYPES,
        "dtype": vocabulary.DTYPES,
        "kv_dtype": vocabulary.KV_DTYPES,
        "page_size": (16, 1, 544, 1024, 32, 7, 64, 48, 2, 17, 128, 256, 1056),
        "head_size": (16, 8, 32, 40, 64, 72, 80, 96, 128, 192, 256),
        "gqa_ratio": (1, 2, 3, 4, 5, 7, 8, 16, 24, 64),
    }
    OTHER_SIZES = ("kv_heads", "window", "chunk", "topk")
    INPUTS = (*vocabulary.INPUTS, "captured")
    EXTREME_INPUTS = vocabulary.EXTREME_INPUTS
    HAZARDS = HAZARDS
    LENGTH_TRAITS = (*BaseCase.LENGTH_TRAITS, "past the window")
    ROW_COUNTS = ("kv_heads", "gqa_ratio")
    VAGUE_CAUSES = (
        *("dropped-key", "masked-key", "foreign-slot", "wrong-slot", "precision", "empty-row"),
        *RARE_FEATURES,
    )
    ECHOED_CAUSES = {"lse-without-sink": "sinks-ignored"}

    # The layer, which is what a kernel is usually compiled for.
    attn_type: str = "decoder"
    kv_heads: Annotated[int, Meta(ge=1, le=256)] = 1
    gqa_ratio: Annotated[int, Meta(ge=1, le=256)] = 1  # query heads for each KV head
    head_size: HeadSize = 64
    value_size: HeadSize | None = None  # the head size of V, if it is not head_size
    latent: bool = False  # As in MLA, V is the first value_size channels of K.
    variant: Annotated[str, Meta(min_length=1, max_length=100)] | None = None  # from `variants`

    # The cache.
    page_size: Annotated[int, Meta(ge=1, le=2**16)] = 16
    layout: str | None = None  # None means the backend's first layout.
    kv_dtype: str = "auto"  # "auto" means the query's dtype.
    k_scale: Factor = 1.0
    v_scale: Factor = 1.0
    scaling: str = "tensor"  # There is one scale for each "tensor", "head" or "token_head".
    row_format: RowFormat | None = None  # The cache is bytes, with codes and scales in each row.
    csr: bool = False  # The block table is given in CSR form only.
    shares_cache: bool = False  # Another layer has already written this step to the cache.

    # The masks.
    causal: bool = True  # By default, only a decoder is causal.
    causal_flags: bool = False  # Some sequences are causal, though `causal` is false.
    first_is_causal: bool = True  # With causal_flags, the second sequence is the opposite.
    window: Reach | None = None  # It counts the query's own position.
    chunk: Reach | None = None  # A query sees only the keys of its own chunk.
    chunk_lookback: Annotated[int, Meta(ge=0, le=1024)] = 0  # earlier chunks that a query also sees
    tree: bool = False  # The queries are a tree of speculative tokens.
    prefix_ranges: bool = False  # Some ranges of tokens see each other in both directions.
    clamped_ranges: bool = False  # The window applies within those ranges too.
    mask_pattern: str | None = None  # which arbitrary mask decides what each query sees
    topk: Annotated[int, Meta(ge=1, le=2**14)] | None = None  # entries in each query's list of keys
    topk_block: Annotated[int, Meta(ge=1, le=2**12)] = 1  # keys that each entry names

    # The scores.
    scale: Factor | None = None  # None means head_size ** -0.5.
    softcap: Factor | None = None
    alibi: bool = False
    alibi_sqrt: bool = False  # The bias grows with the square root of the distance.
    sinks: bool = False
    # With the inputs loud_sinks, the heads take five sizes of sink in turn, starting at this one.
    first_sink_level: Annotated[int, Meta(ge=0, le=4)] = 0

    # Context parallelism, in which key j is on rank j // cp_interleave % cp_ranks.
    cp_ranks: Annotated[int, Meta(ge=1, le=64)] = 1
    cp_rank: Annotated[int, Meta(ge=0, le=63)] = 0
    cp_interleave: Annotated[int, Meta(ge=1, le=2**16)] = 1

    # The step.
    inputs: str = "census"  # the kind of numbers in the query, keys and values
    fp8_query: bool = False
    fp8_output: bool = False
    saturating_output: bool = False  # With fp8_output, the scale is so small that outputs clamp.
    cached: bool = False  # In cross-attention, an earlier step wrote the encoder's tokens.
    copies: Annotated[int, Meta(ge=1, le=2**17)] = 1  # A second batch repeats seqs this often.
    sweep: Sweep | None = None  # The one sequence stands for a range of shorter ones too.
    excerpt: Excerpt | None = None  # With the inputs "captured", this says where the numbers are.

    # Each of these fields is for one property only.
    script: tuple[str, ...] = ()  # For life_cycle, these lines take the place of seqs.
    stale_input: str = "query"  # For new_values, this input was different in the earlier call.
    rope_style: str = "neox"  # for rope_write
    rotary_size: Annotated[int, Meta(ge=2, le=1024)] | None = None  # None means the whole head.

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        spelled = vocabulary.spelled
        given = {"causal": spelled(given.get("attn_type", "decoder")) == "decoder"} | given
        if spelled(given.get("kv_dtype")) == spelled(given.get("dtype", cls.dtype)):
            given["kv_dtype"] = "auto"
        return given

    @classmethod
    def parsers(cls) -> dict[str, Callable[[Any], Any]]:
        return super().parsers() | {
            "layout": one_of("layout", vocabulary.LAYOUTS),
            "scaling": one_of("scaling", vocabulary.SCALINGS),
            "mask_pattern": one_of("mask_pattern", vocabulary.MASK_PATTERNS),
            "rope_style": one_of("rope_style", vocabulary.ROPE_STYLES),
            "stale_input": one_of("stale_input", _STALE_INPUTS),
            "row_format": format_from,
        }

    def plain_fields(self) -> dict[str, Any]:
        fields = super().plain_fields()
        if self.row_format:
            fields["row_format"] = as_plain(self.row_format)
        if self.sweep:
            fields["sweep"] = to_builtins(self.sweep)
        return fields

    def with_turn(self, turn: int) -> Self:
        stale_input = _STALE_INPUTS[turn % (2 if self.latent else 3)]
        case = super().with_turn(turn)
        return case.but(
            saturating_output=self.fp8_output and turn % 4 == 0,
            first_is_causal=not self.causal_flags or turn % 2 == 0,
            first_sink_level=turn % 5 if self.inputs == "loud_sinks" else 0,
            stale_input=stale_input if self.property == "new_values" else "query",
        )

    def without_step(self) -> Self:
        of_the_step = ("k_scale", "v_scale", "cached", "rope_style", "rotary_size", "script")
        return super().without_step().reset([*of_the_step, "copies", "sweep", *traits.TURNS])

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from rules.meaningless(self)

    def too_large(self) -> Iterator[str]:
        return rules.too_large(self)

    def undeclared(self, capabilities: Any) -> Iterator[str]:
        c, fields = capabilities, ["attn_type", "dtype", "gqa_ratio"]
        fields += ["kv_dtype", "page_size"] if self.paged else []
        if self.value_size or self.latent:
            sizes = self.head_size, self.value_channels
            if sizes not in (c.latent_sizes if self.latent else c.uneven_sizes):
                yield f"the pair of head sizes {sizes}"
        else:
            fields.append("head_size")
        for field in (name for name in self.VALUES if name in fields):
            if not allows(getattr(c, f"{field}s"), getattr(self, field)):
                yield f"{field} {getattr(self, field)}"
        if self.layout not in (None, c.layout, *c.other_layouts):
            yield f"the layout {self.layout}"
        if self.variant not in (None, *c.variants):
            yield f"the variant {self.variant}"
        if not allows(c.kv_heads, self.kv_heads):
            yield f"kv_heads {self.kv_heads}"
        if not c.takes_scale(self):
            yield f"the scale {self.softmax_scale:g}"
        for feature in self.used_features:
            yield from feature.undeclared(self, c)

    # The features.

    @classmethod
    def feature_names(cls) -> list[str]:
        return list(CASE_FEATURES)

    @cached_property
    def used_features(self) -> tuple[Feature, ...]:
        return tuple(feature for feature in FEATURES.values() if feature.used(self))

    @property
    def features(self) -> frozenset[str]:
        return frozenset(feature.name for feature in self.used_features if feature.declarable)

    def reset(self, fields: Iterable[str]) -> Self:
        """Return a copy in which these fields have their defaults."""
        return self.but(**{name: self.DEFAULTS[name] for name in fields})

    def without(self, features: Iterable[str]) -> Self:
        """Return a copy without these features, and without any that need them."""
        case = self
        for name in features:
            if FEATURES[name] in case.used_features:
                case = case.reset(FEATURES[name].fields)
        used = {feature.name for feature in case.used_features}
        orphans = [name for name in used if not used.issuperset(FEATURES[name].needs)]
        return case.without(orphans) if orphans else case

    # The layer.

    @property
    def layer(self) -> tuple[Any, ...]:
        declared = (feature for feature in self.used_features if feature.declarable)
        settings = ((name, getattr(self, name)) for feature in declared for name in feature.fields)
        fields = (*self.VALUES, "kv_heads", "value_size", "layout", "variant")
        return *(getattr(self, field) for field in fields), *settings

    @property
    def heads(self) -> int:
        return self.kv_heads * self.gqa_ratio

    @property
    def value_channels(self) -> int:
        return self.value_size or self.head_size

    @property
    def softmax_scale(self) -> float:
        return 1 / math.sqrt(self.head_size) if self.scale is None else self.scale

    @property
    def masks_by_position(self) -> bool:
        """Whether the mask follows from positions alone, and so holds from one step to the next."""
        return not (self.tree or self.prefix_ranges or self.mask_pattern)

    @property
    def queries_are_keys(self) -> bool:
        return self.attn_type == "decoder"

    # The cache.

    @property
    def paged(self) -> bool:
        return self.attn_type not in vocabulary.UNCACHED

    @property
    def page_length(self) -> int:
        return self.page_size * self.cp_ranks if self.paged else 0

    @property
    def fp8(self) -> bool:
        return self.kv_dtype.startswith("float8")

    @property
    def quantized(self) -> bool:
        return self.kv_dtype != "auto" or self.row_format is not None

    @property
    def cache_dtype(self) -> str:
        if self.row_format:
            return "uint8"
        return self.kv_dtype if self.quantized else self.dtype

    @property
    def value_scale(self) -> float:
        return self.k_scale if self.latent else self.v_scale

    def row_width(self, channels: int) -> int:
        """Return the last dimension of a cache that holds this many channels."""
        return self.row_format.row_bytes(channels) if self.row_format else channels

    def held(self, keys: int) -> np.ndarray:
        """Return the positions of the keys that this rank holds, in a sequence of this length."""
        every = np.arange(keys)
        return every[every // self.cp_interleave % self.cp_ranks == self.cp_rank]

    def stored(self, keys: int) -> int:
        """Return how many of a sequence's keys are in this rank's cache."""
        rounds, rest = divmod(keys, self.cp_ranks * self.cp_interleave)
        last = min(max(rest - self.cp_rank * self.cp_interleave, 0), self.cp_interleave)
        return rounds * self.cp_interleave + last

    def pages(self, seq: int) -> int:
        return math.ceil(self.stored(self.seqs[seq][1]) / self.page_size) if self.paged else 0

    def context(self, seq: int) -> int:
        if self.attn_type == "encoder_decoder":
            return self.seqs[seq][1] if self.cached else 0
        return super().context(seq)

    def shareable_pages(self, seq: int) -> int:
        """Return how many full pages of context a sequence could share with the first."""
        return min(self.context(0), self.context(seq)) // self.page_length if self.paged else 0

    def first_visible(self, position: int) -> int:
        """Return the first key that a query at this position, or at a later one, may read."""
        firsts = (feature.first_visible(self, position) for feature in self.used_features)
        return min((first for first in firsts if first is not None), default=0)

    def expired_pages(self, seq: int) -> int:
        """Return how many of a sequence's pages lie wholly before its window."""
        return self.first_visible(self.context(seq)) // self.page_size if self.paged else 0

    # The step.

    @property
    def against_the_oracle(self) -> bool:
        return self.property in AGAINST_THE_ORACLE

    @property
    def has_empty_rows(self) -> bool:
        if self.cp_ranks == 1:
            return super().has_empty_rows
        seen = (n - max(q - 1, 0) if self.causal and n else n for q, n in self.seqs)
        return self.topk is not None or not all(map(self.stored, seen))

    @property
    def has_nan(self) -> bool:
        return super().has_nan or self.fp8_output  # An fp8 output arrives full of NaN.

    def steps(self) -> list[Self]:
        return [self.step(attend) for attend in script.steps(self)]

    def step(self, attend: Attend) -> Self:
        """Return one step of the script as a case of its own."""
        property = "accuracy" if self.inputs in vocabulary.DENSE_INPUTS else "visibility"
        return self.but(
            property=property, script=(), seqs=attend.seqs, cached=attend.cached, history=()
        )

    @property
    def stands_for_more_sequences(self) -> bool:
        """Whether the backend is given more than `seqs`, as copies of them or as a sweep."""
        return self.copies > 1 or self.sweep is not None

    def batches(self) -> list[Self]:
        if self.sweep:
            # A decoder's sequences share even their last pages, so they must write nothing.
            sharing = ["shared_prefix"] if self.paged else []
            sharing += ["skipped_slots"] if self.queries_are_keys else []
            plain = self.but(sweep=None, hazards=[*self.hazards, *sharing])
            return [plain.but(seqs=seqs) for seqs in self.sweep.calls(self.seqs[0])]
        if self.copies > 1:
            return [self.but(copies=1), self.but(copies=1, seqs=self.seqs * self.copies)]
        return []

    # What the case costs.

    @property
    def scores(self) -> int:
        return self.heads * sum(queries * keys for queries, keys in self.seqs)

    @property
    def elements(self) -> int:
        """About how many elements the pool of pages has."""
        pages = sum(map(self.pages, range(len(self.seqs)))) + 3
        slots = pages * self.page_size if self.paged else self.keys
        return slots * self.kv_heads * max(self.head_size, self.value_channels)

    @property
    def effort(self) -> int:
        if self.script:
            return sum(step.effort for step in self.steps())
        if self.sweep:  # The sequence in the middle of the ranges is typical.
            (longest, *_), sweep = self.seqs, self.sweep
            queries = longest[0] - len(sweep.query_range(longest)) // 2
            context = longest[1] - longest[0] - len(sweep.context_range(longest)) // 2
            typical = self.but(sweep=None, seqs=[(queries, queries + max(0, context))])
            return sweep.sequences(longest) * typical.effort
        if self.topk:  # No two queries share their keys.
            listed = math.ceil(self.topk * min(self.topk_block, self.max_seq_len) / 64)
            return self.kv_heads * self.tokens * math.ceil(self.gqa_ratio / 16) * (1 + listed)
        tiles = (math.ceil(q * self.gqa_ratio / 16) * (1 + math.ceil(n / 64)) for q, n in self.seqs)
        return self.kv_heads * sum(tiles)

    @property
    def at_serving_size(self) -> bool:
        return self.property in ("serving_sizes", "plan") or self.stands_for_more_sequences

    @property
    def sequence_count(self) -> int:
        return self.sweep.batch if self.sweep else self.copies * len(self.seqs)

    @property
    def swept_shapes(self) -> int:
        return self.sweep.shapes(self.seqs[0]) if self.sweep else 0

    # How the case is counted and described.

    def settings(self) -> dict[str, list[str]]:
        settings = super().settings() | {"kv_heads": [str(self.kv_heads)]}
        if not self.paged:
            settings["page_size"] = settings["kv_dtype"] = []
        has_two_sizes = self.value_size or self.latent
        optional = {
            "layout": self.layout,
            "variant": self.variant,
            "head_sizes": has_two_sizes and f"{self.head_size}/{self.value_channels}",
            "row_format": self.row_format and self.row_format.name,
            "topk": self.topk,
            "topk_block": self.topk_block > 1 and self.topk_block,
            "scale": f"{self.scale:g}" if self.scale else "default",
        }
        return settings | {name: [str(value)] for name, value in optional.items() if value}

    def sizes(self) -> dict[str, int]:
        if not self.against_the_oracle:
            return {}
        prefills = [keys for queries, keys in self.seqs if queries > 128]
        return {
            "keys in a sequence": self.max_seq_len,
            "queries in a sequence": self.max_query_len,
            "keys under more than 128 queries": max(prefills, default=0),
            "sequences in a batch": self.sequence_count,
            "tokens in a batch": self.copies * self.tokens,
            "KV heads": self.kv_heads,
        }

    @property
    def storage(self) -> str:
        if self.fp8_output or self.fp8_query:
            return "fp8 output" if self.fp8_output else "fp8 query and cache"
        if self.row_format:
            return f"{self.row_format.name} cache"
        scaling = {"tensor": "", "head": ", per head", "token_head": ", per token and head"}
        return f"{self.kv_dtype} cache{scaling[self.scaling]}" if self.quantized else self.dtype

    @property
    def place_in_capture(self) -> str | None:
        return self.excerpt.words() if self.excerpt else None

    def layer_words(self) -> list[str]:
        words = [self.attn_type, self.dtype, *([self.layout] if self.layout else [])]
        if self.paged:
            words.append(f"page {self.page_size}")
        words.append(f"heads {self.heads}/{self.kv_heads}/{self.head_size}")
        words += [feature.words(self) for feature in self.used_features]
        return [*words, f"scale {self.scale:g}"] if self.scale else words

    def step_words(self) -> list[str]:
        lengths, *others = super().step_words()
        if self.sweep:
            lengths = self.sweep.words(self.seqs[0])
        elif self.script:
            lengths = ", ".join(self.script)
        return [f"{lengths}, {self.copies:,} times over" if self.copies > 1 else lengths, *others]

    def sequence_text(self, new: int, total: int) -> str:
        return f"{count(new, 'query')} on {count(total, 'key')}"

    def size_text(self) -> str:
        if self.script:
            return count(len(self.script), "event")
        if self.sweep:
            return f"a sweep of {count(self.swept_shapes, 'sequence')}"
        return f"{count(len(self.seqs), 'sequence')} / {count(self.keys, 'key')}"

    # How the case shrinks.

    def traits(self, simplest: Simplest) -> Iterator[Trait]:
        return traits.removals(self, simplest)

    def contrasts(self, simplest: Simplest) -> Iterator[Trait]:
        return traits.contrasts(self, simplest)

    def moves(self) -> Sequence[Move]:
        return traits.MOVES

    def with_inputs(self, inputs: str) -> Self:
        return self.but(inputs=inputs, excerpt=None, property=traits.property_for(self, inputs))
