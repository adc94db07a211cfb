"""Inline PTX for the instructions, and the control over registers, that Gluon does not offer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_KEEP = gl.constexpr(
    "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; "
    "selp.f32 $0, $1, 0fFF800000, p; }"
)
_DECODE = gl.constexpr(
    "{ .reg .b16 low, high; .reg .b32 a, b; mov.b32 {low, high}, $4; "
    "cvt.rn.f16x2.e4m3x2 a, low; cvt.rn.f16x2.e4m3x2 b, high; "
    "mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b; }"
)
_DECODE_PAIRS = gl.constexpr(
    "{ .reg .b16 even, odd; .reg .b32 sorted; prmt.b32 sorted, $2, 0, 0x3120; "
    "mov.b32 {even, odd}, sorted; cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)


@gluon.jit
def packed(weights, DTYPE: gl.constexpr):
    """Return the weights in 16 bits, two to a register.

    If they stayed separate, the compiler would unpack and repack them on every turn of the loop.
    """
    low, high = gl.split(gl.reshape(weights, [weights.shape[0], weights.shape[1] // 2, 2]))
    ASM: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [low, high], gl.int32, True, 1)


@gluon.jit
def operand(pairs, DTYPE: gl.constexpr, acc):
    """Return `packed` weights as the left operand of a product that adds to `acc`."""
    SUMS: gl.constexpr = acc.type.layout
    low, high = pairs.to(gl.int16), (pairs >> 16).to(gl.int16)
    weights = gl.reshape(gl.join(low, high), [pairs.shape[0], pairs.shape[1] * 2])
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
    return weights.to(DTYPE, bitcast=True)


@gluon.constexpr_function
def _rescale_ptx(n):
    """Return PTX that multiplies a thread's n sums by their rows' decay.

    A warp skips the work if none of its rows has a new peak, which is usual after the first tiles.
    Gluon itself can branch only for a whole group. Elements 0 and 2 belong to a thread's two rows.
    """
    scale = "".join(f"mul.f32 ${i}, ${i}, ${2 * n + i}; " for i in range(n))
    moved = f"setp.neu.f32 p, ${2 * n}, 1.0; setp.neu.or.f32 p, ${2 * n + 2}, 1.0, p; "
    vote = "vote.sync.any.pred p, p, -1; @!p bra.uni SAME; "
    return "{ .reg .pred p; " + moved + vote + scale + "SAME: }"


@gluon.constexpr_function
def _rescale_constraints(n):
    return ",".join(["=f"] * n + [str(i) for i in range(n)] + ["f"] * n)


@gluon.jit
def rescaled(acc, decay):
    """Return acc * decay."""
    OWN: gl.constexpr = acc.shape[1] // 2  # elements in each thread
    return gl.inline_asm_elementwise(
        _rescale_ptx(OWN), _rescale_constraints(OWN), [acc, decay], gl.float32, True, OWN
    )


@gluon.jit
def decoded(words):
    """Return the four e4m3 codes in each word as fp16."""
    a, b, c, d = gl.inline_asm_elementwise(
        _DECODE, "=h,=h,=h,=h,r", [words], (gl.float16, gl.float16, gl.float16, gl.float16), True, 1
    )
    return gl.reshape(gl.join(gl.join(a, c), gl.join(b, d)), [words.shape[0], words.shape[1] * 4])


@gluon.jit
def decoded_pairs(pairs):
    """Return the first and the second e4m3 code of each int16, as two tensors of fp16."""
    return gl.inline_asm_elementwise(
        _DECODE_PAIRS, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2
    )


@gluon.jit
def launch_dependents():
    """Let the next kernel, the merge, start early."""
    gl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1
    )


@gluon.jit
def halves(x):
    """Return the left and the right half of a matrix, without moving them between registers."""
    return gl.split(gl.permute(gl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), (0, 2, 1)))


@gluon.jit
def low_bits(count):
    """Return a word whose lowest `count` bits are set, for a count from 0 to 32."""
    return gl.inline_asm_elementwise(
        "bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1
    )


@gluon.jit
def mask_by_bit(x, word, bit):
    """Return `x` where `word` has `bit` set, and -inf elsewhere.

    With `gl.where`, LLVM would pack the conditions into vectors.
    """
    return gl.inline_asm_elementwise(_KEEP, "=f,f,r,r", [x, word, bit], gl.float32, True, 1)


@gluon.jit
def unknown_zero():
    """Return a 0 that LLVM cannot move out of a loop, so that what depends on it stays inside."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def late_zero():
    """Return a 0 that not even the assembler can compute early: the top bit of the 64-bit clock."""
    return gl.inline_asm_elementwise(
        "mov.u32 $0, %clock_hi; shr.u32 $0, $0, 31;", "=r", [], gl.int32, False, 1
    )


@gluon.jit
def tanh(x):
    """Return the hardware's tanh, whose relative error is at most 2^-11."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.constexpr_function
def _wait_ptx(n):
    return f"{{ .reg .pred p; setp.eq.b32 p, ${2 * n - 1}, -1; @p nanosleep.u32 0; }}"


@gluon.constexpr_function
def _wait_constraints(n):
    return ",".join(["=r"] * n + ["r"] * n)


@gluon.jit
def wait_for(words):
    """Wait here until `words` are loaded, by a use that the assembler cannot drop or move."""
    OWN: gl.constexpr = words.numel // 128
    gl.inline_asm_elementwise(_wait_ptx(OWN), _wait_constraints(OWN), [words], gl.int32, False, OWN)


@gluon.jit
def prefetch(pointers):
    """Start bringing these addresses into L2."""
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1
    )


@gluon.constexpr_function
def _barrier_ptx(kind, number):
    return f"bar.{kind} {number}, 256; // $0"


@gluon.jit
def pair_barrier(KIND: gl.constexpr, NUMBER: gl.constexpr):
    """Meet another group at a hardware barrier. With KIND "sync" wait, and with "arrive" go on."""
    gl.inline_asm_elementwise(_barrier_ptx(KIND, NUMBER), "=r", [], gl.int32, False, 1)
