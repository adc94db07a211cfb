import time

import triton
import triton.language as tl

from tests.runner.targets import Small


@triton.jit
def _dawdle(pause: tl.constexpr):
    pause(0.05)


class Slow(Small):
    def forward(self, b):
        _dawdle[(40,)](time.sleep)
        return super().forward(b)


@triton.jit(do_not_specialize=["index"])
def read_and_discard(scratch, index):
    tl.store(scratch, tl.load(scratch + index))


@triton.jit
def _with_rare_branches(output, keys):
    if keys == 1777:
        tl.store(output, 9.0)
    if keys < 0:
        tl.store(output, 0.0)  # never runs


class WrongInARareBranch(Small):
    def forward(self, b):
        output, lse = super().forward(b)
        _with_rare_branches[(1,)](output, b.max_seq_len)
        return output, lse
