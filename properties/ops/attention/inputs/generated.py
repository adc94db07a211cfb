"""The numbers in a case: each sequence's queries, keys and values, before any paging."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.properties.formats.codec import power_of_two
from kvgate.properties.formats.lookup import codec_for
from kvgate.reference import fp8

from ..case import Case
from ..features import sparse

LARGEST = 2.0**14  # No element of a generated query, key or value is larger.


class Numbers(NamedTuple):
    """One sequence's tensors, in the case's dtype."""

    query: Tensor  # [queries, heads, head_size]
    key: Tensor  # [keys, kv_heads, head_size], cached tokens included
    value: Tensor


_Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Draw:
    """One sequence of a case, and its random streams."""

    case: Case
    seq: int

    @property
    def query_shape(self) -> tuple[int, int, int]:
        return self.case.seqs[self.seq][0], self.case.heads, self.case.head_size

    @property
    def key_shape(self) -> tuple[int, int, int]:
        return self.case.seqs[self.seq][1], self.case.kv_heads, self.case.head_size

    @property
    def value_shape(self) -> tuple[int, int, int]:
        return *self.key_shape[:2], self.case.value_channels

    def stream(self, name: str) -> Stream:
        return Stream(self.case.seed, name, self.seq)


def cos_sin_table(stream: Stream, positions: int, size: int) -> Tensor:
    """Return an fp32 table for RoPE. It uses no sines, whose last bits vary between machines."""
    t = 4 * stream.uniform(positions, size // 2) - 2
    return torch.from_numpy(np.concatenate([1 - t * t, 2 * t], 1) / np.tile(1 + t * t, 2)).float()


def storable(x: float, scale: float) -> float:
    """Return a number close to x whose code, in a cache with this scale, is a power of two."""
    return scale * power_of_two(x / scale)


def largest_stored(case: Case, scale: float) -> float:
    f = case.row_format
    limit = f.largest if f else fp8.largest(getattr(torch, case.cache_dtype))
    return storable(min(LARGEST, limit * scale), scale)


def _census(draw: _Draw, classes: int) -> _Arrays:
    """Give each key a value of +-1 in one channel, so that the output counts the keys read.

    Signs alternate among the keys of a class and channel, so any range of keys sums to -1, 0 or 1
    and a single key shows at any length. A query scores 0 against its own class and far less
    against the others, which ties each value to its key.
    """
    case, (keys, kv_heads, size) = draw.case, draw.value_shape
    member = draw.stream("class").integers(classes, keys, kv_heads)
    channel = draw.stream("channel").integers(size, keys, kv_heads)
    for head in range(kv_heads):  # In a short sequence, each key has a channel of its own.
        channel[:size, head] = draw.stream(f"first {head}").permutation(size)[:keys]
    value = np.zeros(draw.value_shape, np.float32)
    for head in range(kv_heads):
        group = member[:, head] * size + channel[:, head]
        order = np.argsort(group, kind="stable")
        rank = np.arange(keys) - np.searchsorted(group[order], group[order])
        value[order, head, channel[order, head]] = (1 - 2 * (rank % 2)) * storable(1, case.v_scale)

    if classes == 1:
        return np.zeros(draw.query_shape), draw.stream("key").normal(*draw.key_shape), value
    size = case.head_size
    owner, depth = np.arange(size) % classes, storable(4, case.k_scale)
    wanted = (np.arange(draw.query_shape[0])[:, None] + np.arange(case.heads)) % classes
    height = power_of_two(16 / (depth * (size // classes) * case.softmax_scale))
    key = (owner != member[..., None]) * np.float32(-depth)
    return (owner == wanted[..., None]) * height, key, value


def _keyed_census(draw: _Draw) -> _Arrays:
    return _census(draw, max(1, min(max(2, draw.case.gqa_ratio), draw.case.head_size // 2)))


def _needles(draw: _Draw) -> _Arrays:
    """Point each query at one key: at an end of its range, just outside it, or at a page edge."""
    case, (queries, heads, size), keys = draw.case, draw.query_shape, draw.key_shape[0]
    key, value = draw.stream("key").signs(*draw.key_shape), _normal(draw)[2]
    if keys == 0:
        return np.ones(draw.query_shape), key, value
    pos = np.broadcast_to(np.arange(keys - queries, keys)[:, None], (queries, heads))
    reach: np.ndarray | int = case.window or keys
    if case.chunk:
        reach = pos % case.chunk + 1 + case.chunk * case.chunk_lookback
    anywhere = draw.stream("target").integers(keys, queries, heads)
    edge = anywhere // case.page_size * case.page_size
    targets = [pos, pos + 1, pos - reach + 1, pos - reach, pos + reach - 1, pos + reach]
    targets += [edge, edge - 1, anywhere]
    if case.topk:  # A query may also point at a key in its list, or at the key next to that.
        named = sparse.lists(case, draw.seq)
        entry = draw.stream("entry").integers(case.topk, queries, heads)
        own_list = np.arange(heads) * named.shape[1] // heads
        listed = named[np.arange(queries)[:, None], own_list, entry]
        first, last = listed * case.topk_block, (listed + 1) * case.topk_block - 1
        targets += [first, last, first, last, first - 1, last + 1]
    target = np.choose(draw.stream("kind").integers(len(targets), queries, heads), targets)
    unit = storable(1, case.k_scale)
    height = power_of_two(24 / (size * unit * case.softmax_scale))
    needle = key[target.clip(0, keys - 1), np.arange(heads) // case.gqa_ratio]
    return height * needle, unit * key, value


def _normal(draw: _Draw, spread: float = 1.0) -> _Arrays:
    """Draw normal numbers whose scores have the standard deviation `spread`, at any scale."""
    gain = spread / (draw.case.softmax_scale * math.sqrt(draw.case.head_size))
    return (
        (draw.stream("query").normal(*draw.query_shape) * np.float64(gain)).clip(-LARGEST, LARGEST),
        draw.stream("key").normal(*draw.key_shape),
        draw.stream("value").normal(*draw.value_shape),
    )


def _mean_v(draw: _Draw, size: float = 1.0) -> _Arrays:
    """Draw values that do not average out, so that sums grow with the context."""
    query, key, value = _normal(draw)
    stream, shape = draw.stream("offset"), draw.value_shape[1:]
    return query, key, (0.5 * value + (1 + stream.uniform(*shape)) * stream.signs(*shape)) * size


def _winner(draw: _Draw, sign: int, size: float) -> _Arrays:
    """Make scores of about sign * size, with one key in each row that beats all the others.

    Only a clear winner has a defined answer at such sizes. Each q.k is a power of two, because a
    sound kernel's fused multiply-add leaves the rounding error of score * scale in the exponent.
    """
    case, (queries, _, _), (keys, kv_heads, head_size) = draw.case, draw.query_shape, draw.key_shape
    several_winners = any(feature.irregular for feature in case.used_features)
    inexact = case.k_scale != power_of_two(case.k_scale) or case.scaling == "token_head"
    if case.alibi or inexact or several_winners or case.row_format:
        size = min(size, 2.0**16)
    used = int(power_of_two(head_size))
    product = size / (used * case.softmax_scale)
    k = min(storable(math.sqrt(product), case.k_scale), largest_stored(case, case.k_scale) / 2)
    # A kernel may fold the scales into a 16-bit query, which must not overflow.
    q = power_of_two(min(product / k, LARGEST / max(1, case.softmax_scale * max(1, case.k_scale))))

    if case.window is None or case.window >= keys:
        period, phases = max(1, keys), (keys - queries + 1 if case.causal else keys)
    else:
        period = phases = case.window if case.causal else 2 * case.window - 1
    phase = draw.stream("phase").integers(max(1, phases), kv_heads)
    wins = np.arange(keys)[:, None] % period == phase
    channels = np.arange(head_size) < used
    key = np.where(wins == (sign > 0), 2 * k, k)[..., None] * channels
    return np.broadcast_to(sign * q * channels, draw.query_shape), key, _normal(draw)[2]


def _heavy_key(draw: _Draw) -> _Arrays:
    """Make the first key that a row sees score 7.5 above the rest, as an attention sink does.

    Each other weight is then too light for unscaled e4m3, though together they may be most of the
    row. Every value is the same, so any weight that is lost shows in the output.
    """
    case, keys = draw.case, draw.key_shape[0]
    unit = storable(1, case.k_scale)
    heavy = np.arange(keys) % (case.window or case.chunk or keys + 1) == 0
    height = min(LARGEST, 7.5 / (case.head_size * unit * case.softmax_scale))
    # With a scale for each token, small values give small scales, which a kernel may fold in.
    size = 2.0**-7 if case.scaling == "token_head" else storable(1, case.v_scale)
    key = np.broadcast_to(unit * heavy[:, None, None], draw.key_shape)
    return np.full(draw.query_shape, height), key, np.full(draw.value_shape, size)


def _close_scores(draw: _Draw) -> _Arrays:
    """Make the first half of q.k the same for every key, so that only the rest tells keys apart.

    That half holds each key's largest numbers, so that every row's scale rounds it alike.
    """
    query, key, value = _normal(draw)
    half = draw.case.head_size // 2
    query[..., :half], key[..., :half] = np.abs(query).mean() if query.size else 0, 1
    return query, key.clip(-1, 1), value


def _large_values(draw: _Draw) -> _Arrays:
    query, key, value = _normal(draw, 0.25)
    return query, key, (0.8 + 0.04 * value) * largest_stored(draw.case, draw.case.v_scale)


def _small_values(draw: _Draw) -> _Arrays:
    case = draw.case
    if case.kv_dtype == "int8":
        return _mean_v(draw, case.v_scale)
    if case.fp8:
        return _mean_v(draw, torch.finfo(getattr(torch, case.kv_dtype)).tiny * case.v_scale / 2)
    return _mean_v(draw, 2.0**-13 if case.dtype == "float16" else 2.0**-40)


def _rounding_edges(draw: _Draw) -> _Arrays:
    case = draw.case

    def rows(name: str, scale: float, shape: tuple[int, int, int]) -> np.ndarray:
        exact = torch.tensor(scale, dtype=torch.float64)
        codec = codec_for(getattr(torch, case.cache_dtype), case.row_format, exact, shape[2])
        return codec.edge_rows(draw.stream(name), shape, case.dtype)

    key = rows("key", case.k_scale, draw.key_shape)
    return np.zeros(draw.query_shape), key, rows("value", case.v_scale, draw.value_shape)


_BUILDERS: dict[str, Callable[[_Draw], _Arrays]] = {
    "census": lambda draw: _census(draw, 1),
    "keyed_census": _keyed_census,
    "needles": _needles,
    "randn": _normal,
    "peaked": lambda draw: _normal(draw, 4),
    "mean_v": _mean_v,
    "high_scores": lambda draw: _winner(draw, 1, 256),
    "highest_scores": lambda draw: _winner(draw, 1, 2.0**40),
    "low_scores": lambda draw: _winner(draw, -1, 256),
    "lowest_scores": lambda draw: _winner(draw, -1, 2.0**40),
    "near_cap": lambda draw: _normal(draw, draw.case.softcap or 8),
    "loud_sinks": _mean_v,
    "large_values": _large_values,
    "small_values": _small_values,
    "heavy_key": _heavy_key,
    "close_scores": _close_scores,
    "rounding_edges": _rounding_edges,
}


def _latent(case: Case, seq: int) -> _Arrays:
    """Draw keys whose first channels are the values. The other channels steer the scores."""
    follows_groups = case.row_format and case.inputs == "rounding_edges"
    if follows_groups or case.inputs == "close_scores":  # These are made for the whole row.
        query, key, _ = _BUILDERS[case.inputs](_Draw(case.but(value_size=None), seq))
        return query, key, key[..., : case.value_channels]
    rank = case.value_size or case.head_size - max(1, case.head_size // 8)
    steering = case.but(
        head_size=case.head_size - rank,
        value_size=rank,
        scale=case.softmax_scale,
        v_scale=case.k_scale,
    )
    query, key, value = _BUILDERS[case.inputs](_Draw(steering, seq))
    query = np.concatenate([np.zeros((*query.shape[:2], rank)), query], -1)
    if case.inputs in ("randn", "peaked", "near_cap"):
        query = _BUILDERS[case.inputs](_Draw(case, seq))[0]
    key = np.concatenate([value, key], -1)
    return query, key, key[..., : case.value_channels]


def numbers(case: Case, seq: int) -> Numbers:
    arrays = _latent(case, seq) if case.latent else _BUILDERS[case.inputs](_Draw(case, seq))
    dtype = getattr(torch, case.dtype)
    plain = (np.require(x, np.float32, ["WRITEABLE", "C_CONTIGUOUS"]) for x in arrays)
    return Numbers(*(torch.from_numpy(x).to(dtype) for x in plain))
