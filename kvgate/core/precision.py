"""How coarsely a kernel says that it rounds."""

from dataclasses import dataclass

from kvgate.core import vocabulary
from kvgate.core.errors import unknown

_ROUNDINGS = (*vocabulary.DTYPES, "tfloat32", "float8_e4m3fn")
_ALSO = {"scores": ["query"], "fp8_cache_operands": ["cache"]}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The formats that a kernel rounds to, where they are coarser than the default.

    By default Q, K, the softmax weights and split partials may be rounded to the query's dtype,
    and everything else is fp32. The judges' limits follow from this.
    """

    operands: str | None = None  # Q, K, V and the weights; "tfloat32" is tl.dot's default for fp32
    query: str | None = None
    weights: str | None = None
    scores: str | None = None  # this may also be "query", which means the query's dtype
    fp8_query_weights: str | None = None  # the weights, in cases whose query arrives in fp8
    fp8_cache_operands: str | None = None  # Q and the weights, over an fp8 cache; also "cache"
    group_scales: str | None = None  # a packed row's scales, before they multiply its codes
    entries: str | None = None  # what `compress` returns, if it has been through a cache
    # Weights are rounded to fp8 unscaled, so weights under 2^-10 of the row's largest become zero.
    light_weights_vanish: bool = False

    def __post_init__(self) -> None:
        if not isinstance(vanish := self.light_weights_vanish, bool):
            raise ValueError(f"light_weights_vanish is True or False: {vanish!r}")
        for field, given in vars(self).items():
            if field == "light_weights_vanish" or given is None:
                continue
            name, known = vocabulary.spelled(given), (*_ROUNDINGS, *_ALSO.get(field, ()))
            if name not in known:
                raise ValueError(unknown("precision", given, known))
            object.__setattr__(self, field, name)
