"""One group's 64 rows of a unit, and their results on the way out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvgate.kernels.addressing import row_at
from kvgate.kernels.hopper import registers, versions
from kvgate.kernels.merge import normalise

ROWS = gl.constexpr(64)
VECTORS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.constexpr_function
def products(columns, bits=16):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def located(row, unit, SPEC: gl.constexpr):
    """The token and the head of each of a sequence's rows."""
    query, member = row.to(gl.uint32) // SPEC.ratio, row.to(gl.uint32) % SPEC.ratio
    return unit.first_token + query.to(gl.int32), unit.kv_head * SPEC.ratio + member.to(gl.int32)


@gluon.jit
def rows_of(unit, GROUP: gl.constexpr, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    COUNT: gl.constexpr = min(ROWS, SPEC.rows)  # a narrow unit has fewer than one group's
    row = unit.first_row + GROUP * ROWS + gl.arange(0, COUNT, LAYOUT)
    token, head = located(row, unit, SPEC)
    return row, token, head


@gluon.jit
def beside(x, matrix):
    """A value for each row, as a column in the matrix's layout."""
    return gl.convert_layout(x, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def partial_rows(row, unit, SPEC: gl.constexpr):
    """Where the rows of a split unit go, for the merge."""
    return (unit.partial * SPEC.kv_heads + unit.kv_head) * SPEC.rows + row - unit.first_row


@gluon.jit
def store_stats(partials, index, peak, total):
    gl.store(partials.stats + index * 2, peak)
    gl.store(partials.stats + index * 2 + 1, total)


@gluon.jit
def finish(sums, peak, total, staging, unit, results, partials, FIRST, GROUP, SPEC):
    """`sums` are pieces of the channels from FIRST on."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums[0].type.layout)
    STEP: gl.constexpr = sums[0].shape[1]
    peak, total = gl.convert_layout(peak, BY_ROW), gl.convert_layout(total, BY_ROW)
    row, token, head = rows_of(unit, GROUP, SPEC, BY_ROW)
    if unit.partial < 0:
        factor = normalise(peak, total, token, head, row < unit.rows, results, SPEC)
        line, tokens, heads = rows_of(unit, GROUP, SPEC, gl.SliceLayout(1, VECTORS))
        target = (row_at(results.output, tokens, heads)[:, None], (line < unit.rows)[:, None])
        for piece in gl.static_range(len(sums)):
            x = (sums[piece] * beside(factor, sums[piece])).to(staging.dtype)
            _store(x, staging, target, FIRST + piece * STEP, SPEC)
    else:
        index = partial_rows(row, unit, SPEC)
        for piece in gl.static_range(len(sums)):
            acc = sums[piece]
            columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
            at = partials.acc + beside(index, acc) * SPEC.value_channels + FIRST + piece * STEP
            gl.store(at + columns, acc, beside(row, acc) < unit.rows)
        if FIRST == 0:
            store_stats(partials, index, peak, total)
    versions.barrier()  # or the assembler takes the caller's whole loop for divergent


@gluon.jit
def _store(x, staging, target, FIRST: gl.constexpr, SPEC: gl.constexpr):
    """Through shared memory, so that each thread stores 16 adjacent bytes."""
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
