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
