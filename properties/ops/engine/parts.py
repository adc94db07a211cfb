"""The parts of an engine's case: the layers of its model, and the plans of its requests."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

MOST_TOKENS, MOST_BRANCHES = 2**13, 7
# The features that a model fixes, each with the field of `Layer` that turns it on.
LAYER_FEATURES = {
    "window": "window",
    "chunked_local": "chunk",
    "softcap": "softcap",
    "alibi": "alibi",
    "sinks": "sinks",
    "kv_sharing": "shares_cache",
}

Count = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
Size = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Layer(_Part, frozen=True):
    """One decoder layer. Each field means what it does in a case of attention."""

    kv_heads: Annotated[int, Meta(ge=1, le=8)] = 1
    gqa_ratio: Annotated[int, Meta(ge=1, le=128)] = 1
    head_size: Annotated[int, Meta(ge=1, le=1024)] = 32
    window: Size | None = None
    chunk: Size | None = None
    softcap: Annotated[float, Meta(gt=0, le=1000)] | None = None
    alibi: bool = False
    sinks: bool = False
    shares_cache: bool = False  # It reads the keys of the last layer like it, and writes none.

    def pool_fields(self) -> dict[str, int | None]:
        """Return the fields in which layers must agree if an engine keeps them in one pool."""
        return {"window": self.window, "kv_heads": self.kv_heads, "head_size": self.head_size}

    def words(self) -> str:
        sizes = f"heads {self.kv_heads * self.gqa_ratio}/{self.kv_heads}/{self.head_size}"
        values = {field: getattr(self, field) for field in LAYER_FEATURES.values()}
        used = (field if x is True else f"{field} {x:g}" for field, x in values.items() if x)
        return ", ".join([sizes, *used])


def fit_two_pools(layers: Sequence[Layer]) -> bool:
    """Return whether one pool can hold all the full layers, and another all the windowed ones."""
    shapes = {tuple(layer.pool_fields().values()) for layer in layers}
    return len(shapes) == len({bool(layer.window) for layer in layers})


class RequestPlan(_Part, frozen=True):
    """What a client does with one request. Times are counted in the engine's steps.

    All requests have one common text, so each shares a prefix with every other. A request with a
    `branch` leaves that text at `branch_at`, and goes on with the text of that branch.
    """

    arrives: Count = 0
    aborted_after: Size | None = None
    branch: Annotated[int, Meta(ge=0, le=MOST_BRANCHES)] = 0
    branch_at: Count = 0
    rejoins: bool = False  # Only one token is the branch's, so the later pages look shared.
    stops: bool = False  # The answer ends with a stop token, and not at a limit on its length.
    salt: Count = 0  # Requests with different salts must share nothing.
    priority: Count = 0  # The lowest is served first.
    # It is the next turn of the request before it, whose pages it keeps. Its prompt is all that
    # the model was given in that request, and then new tokens. It is sent after that answer.
    resumes: bool = False
