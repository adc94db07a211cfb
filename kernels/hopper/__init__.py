"""Attention kernels for Hopper GPUs (H100 and H200). Read ../flash.py before these.

They are written in Gluon, Triton's lower-level language, in which a kernel chooses its own register
layouts, shared memory and barriers. They take the same items as the portable kernel, and leave the
same partial results. The files here use these words:

    group   four warps, which run one matrix product of 64 rows together
    role    some warps of a program with one job, such as loading keys or multiplying
    ring    buffers in shared memory, which one role fills while others read them (rings.py)
    stage   one buffer of a ring
    unit    one item of work for one KV head (work.py)
    turn    a key tile's place in the order in which a unit visits its tiles
    TMA     the GPU's engine for copying a box of a tensor into shared memory
    fence   an instruction that lets the tensor cores see what threads wrote to shared memory

A role counts the units that it has finished in `taken`, and their key tiles in `loaded` or `used`.
"""
