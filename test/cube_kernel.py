"""Triton reads a kernel's names from its module, which only a machine with a GPU can import."""

import triton
import triton.language as tl


@triton.jit
def cube(source, target):
    x = tl.load(source + tl.arange(0, 64))
    tl.store(target + tl.arange(0, 64), x * x * x)
