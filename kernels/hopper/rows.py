"""One group's half of a tile's rows: its queries on the way in, and its results on the way out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kvgate.kernels.addressing import row_at, scaled
from kvgate.kernels.merge import normalise

ROWS = gl.constexpr(64)
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def rows_of(item, kv_head, GROUP: gl.constexpr, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    row = gl.load(item + 3) + GROUP * ROWS + gl.arange(0, ROWS, LAYOUT)
    return row, gl.load(item + 1) + row // SPEC.ratio, kv_head * SPEC.ratio + row % SPEC.ratio


@gluon.jit
def beside(x, matrix):
    """A value for each row, as a column in the matrix's layout."""
    return gl.convert_layout(x, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def load_query(queries, item, kv_head, rows, GROUP: gl.constexpr, SPEC: gl.constexpr):
    row, token, head = rows_of(item, kv_head, GROUP, SPEC, gl.SliceLayout(1, _STORED))
    channel = gl.arange(0, SPEC.channels, gl.SliceLayout(0, _STORED))[None, :]
    wanted = ((row < rows) & (rows > 0))[:, None] & (channel < SPEC.head_size)
    return gl.load(row_at(queries, token, head)[:, None] + channel, wanted, other=0.0)


@gluon.jit
def stage_query(target, q, scoring, kv_head, BY_ROW: gl.constexpr):
    """Put the queries where the tensor cores read them, and give each row's factor to its score."""
    gain = scaled(
        gl.full([ROWS], 1.0, gl.float32, BY_ROW) * scoring.scale, scoring.k_scale, kv_head
    )
    if scoring.q_scale is not None:
        gain *= gl.load(scoring.q_scale)
    target.store(q)
    fence_async_shared()
    return gain


@gluon.jit
def finish(sums, peak, total, staging, item, kv_head, results, partials, GROUP, SPEC):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums[0].type.layout)
    FIRST: gl.constexpr = sums[0].shape[1]
    peak, total = gl.convert_layout(peak, BY_ROW), gl.convert_layout(total, BY_ROW)
    rows, partial = gl.load(item + 2), gl.load(item + 7)
    row, token, head = rows_of(item, kv_head, GROUP, SPEC, BY_ROW)
    if partial < 0:
        factor = normalise(peak, total, token, head, row < rows, results, SPEC)
        # Through shared memory, so that each thread stores 16 adjacent bytes.
        for piece in gl.static_range(len(sums)):
            x = sums[piece] * beside(factor, sums[piece])
            staging.slice(piece * FIRST, x.shape[1], dim=1).store(x.to(staging.dtype))
        line, tokens, heads = rows_of(item, kv_head, GROUP, SPEC, gl.SliceLayout(1, _STORED))
        channel = gl.arange(0, SPEC.channels, gl.SliceLayout(0, _STORED))[None, :]
        target = row_at(results.output, tokens, heads)[:, None] + channel
        gl.store(target, staging.load(_STORED), (line < rows)[:, None] & (channel < SPEC.head_size))
    else:
        index = (partial * SPEC.kv_heads + kv_head) * SPEC.rows + row % SPEC.rows
        for piece in gl.static_range(len(sums)):
            acc = sums[piece]
            columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
            at = partials.acc + beside(index, acc) * SPEC.channels + piece * FIRST + columns
            gl.store(at, acc, beside(row, acc) < rows)
        gl.store(partials.stats + index * 2, peak)
        gl.store(partials.stats + index * 2 + 1, total)
