"""How coarsely a kernel says that it rounds."""

from dataclasses import dataclass, fields

from kvgate.core import vocabulary
from kvgate.core.errors import unknown

_ROUNDINGS = (*vocabulary.DTYPES, "tfloat32", "float8_e4m3fn")
_ALSO = {"scores": ["query"], "fp8_cache_operands": ["cache"]}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """Formats that a kernel rounds to, where they are coarser than the default.

    By default Q, K, the softmax weights and split partials may be rounded to the query's dtype,
    and everything else is fp32. The judges' limits follow from this.
    """

    operands: str | None = None  # Q, K, V and the weights; "tfloat32" is tl.dot's default for fp32
    query: str | None = None
    weights: str | None = None
    scores: str | None = None  # also "query": whichever dtype the query has
    fp8_query_weights: str | None = None  # the weights, in cases whose query arrives in fp8
    fp8_cache_operands: str | None = None  # Q and the weights, over an fp8 cache; also "cache"
    group_scales: str | None = None  # a packed row's scales, before they multiply its codes
    entries: str | None = None  # what `compress` returns, if it has been through a cache
    # Weights are rounded to fp8 unscaled, so those under 2^-10 of the row's largest become zero.
    light_weights_vanish: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.light_weights_vanish, bool):
            raise ValueError(
                f"light_weights_vanish is True or False: {self.light_weights_vanish!r}"
            )
        for field in fields(self)[:-1]:
            known = (*_ROUNDINGS, *_ALSO.get(field.name, ()))
            if (given := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, name := vocabulary.spelled(given))
                if name not in known:
                    raise ValueError(unknown("precision", given, known))
