"""Find the tokens and heads of one group's 64 rows, and store those rows' results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvgate.kernels.addressing import row_at
from kvgate.kernels.hopper import registers, versions
from kvgate.kernels.merge import normalise

ROWS = gl.constexpr(64)
VECTORS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.constexpr_function
def products(columns, bits=16):
    """Return the register layout of a group's matrix product with this many columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def token_and_head(row, unit, SPEC: gl.constexpr):
    """Return the token and the head of each of a sequence's rows."""
    query, member = row.to(gl.uint32) // SPEC.ratio, row.to(gl.uint32) % SPEC.ratio
    return unit.first_token + query.to(gl.int32), unit.kv_head * SPEC.ratio + member.to(gl.int32)


@gluon.jit
def rows_of(unit, GROUP: gl.constexpr, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    """Return the rows of the unit that belong to group number GROUP, their tokens and heads."""
    COUNT: gl.constexpr = min(ROWS, SPEC.rows)  # a unit of narrow.py has fewer than 64 rows
    row = unit.first_row + GROUP * ROWS + gl.arange(0, COUNT, LAYOUT)
    token, head = token_and_head(row, unit, SPEC)
    return row, token, head


@gluon.jit
def as_column(x, matrix):
    """Return `x`, which has a value for each row, as a column in the layout of `matrix`."""
    return gl.convert_layout(x, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def partial_rows(row, unit, SPEC: gl.constexpr):
    """Return where the rows of a split unit go among the partial sums."""
    return (unit.partial * SPEC.kv_heads + unit.kv_head) * SPEC.rows + row - unit.first_row


@gluon.jit
def store_stats(partials, index, peak, total):
    gl.store(partials.stats + index * 2, peak)
    gl.store(partials.stats + index * 2 + 1, total)


@gluon.jit
def finish(sums, peak, total, staging, unit, results, partials, FIRST, GROUP, SPEC):
    """Store a group's rows of the output, or its partial sums if the unit is part of a split tile.

    `sums` holds the channels from FIRST on, in consecutive pieces.
    """
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums[0].type.layout)
    STEP: gl.constexpr = sums[0].shape[1]
    peak, total = gl.convert_layout(peak, BY_ROW), gl.convert_layout(total, BY_ROW)
    row, token, head = rows_of(unit, GROUP, SPEC, BY_ROW)
    if unit.partial < 0:
        factor = normalise(peak, total, token, head, row < unit.rows, results, SPEC)
        line, tokens, heads = rows_of(unit, GROUP, SPEC, gl.SliceLayout(1, VECTORS))
        target = (row_at(results.output, tokens, heads)[:, None], (line < unit.rows)[:, None])
        for piece in gl.static_range(len(sums)):
            x = (sums[piece] * as_column(factor, sums[piece])).to(staging.dtype)
            _store(x, staging, target, FIRST + piece * STEP, SPEC)
    else:
        index = partial_rows(row, unit, SPEC)
        for piece in gl.static_range(len(sums)):
            acc = sums[piece]
            columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
            at = partials.acc + as_column(index, acc) * SPEC.value_channels + FIRST + piece * STEP
            gl.store(at + columns, acc, as_column(row, acc) < unit.rows)
        if FIRST == 0:
            store_stats(partials, index, peak, total)
    versions.barrier()  # without this, the assembler treats the caller's loop as divergent


@gluon.jit
def _store(x, staging, target, FIRST: gl.constexpr, SPEC: gl.constexpr):
    """Store `x` by way of shared memory, so that each thread writes 16 adjacent bytes."""
    WIDTH: gl.constexpr = x.shape[1]
    if staging.shape[1] < WIDTH:
        left, right = registers.halves(x)
        _store(left, staging, target, FIRST, SPEC)
        _store(right, staging, target, FIRST + WIDTH // 2, SPEC)
    else:
        used = staging.slice(0, WIDTH, dim=1)
        used.store(x)
        channel = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, VECTORS))[None, :]
        gl.store(target[0] + channel, used.load(VECTORS), target[1] & (channel < SPEC.value_size))
