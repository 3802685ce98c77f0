"""Runs a GPU's program once on zeros, in the background, so that its capture stalls no step.

XLA has cuDNN build each plan at a program's first run. For a convolution with groups that is a
compile, of a third of a second. The first run cannot be a capture in the background, because the
job's waits for the whole GPU would fail meanwhile. So it is a real one, in memory of its own, and
with our custom calls left out.
"""

import itertools
from collections.abc import Callable
from typing import Any

from ..core import bindings
from . import backend, replays
from .replays import ALIGNMENT, Interface

_SPARE_BYTES = 2 << 30


def is_useful(optimized_hlo: str) -> bool:
    """XLA's kernels stay within their buffers whatever the values are, but a user's may not."""
    return '"__cudnn$' in optimized_hlo and "xla.gpu.triton" not in optimized_hlo


def offsets_of(interface: Interface) -> tuple[list[int], int]:
    """Each buffer's place in one block, and its size. Those that are only read share its start."""
    sizes = [-(-nbytes // ALIGNMENT) * ALIGNMENT for nbytes in interface.buffer_bytes]
    homes = interface.homes
    read = set(range(len(sizes))) - set(homes)
    shared = max(sizes[place] for place in read)
    *starts, end = itertools.accumulate((sizes[home] for home in homes), initial=shared)
    own = dict(zip(homes, starts, strict=True))
    return [own.get(place, 0) for place in range(len(sizes))], end


def rehearse(run: Callable[..., Any], interface: Interface, scratch_bytes: int) -> None:
    """If the GPU has room for it beside the job."""
    offsets, nbytes = offsets_of(interface)
    free, _ = bindings.gpu_memory(backend.gpu_ordinal())
    if nbytes + scratch_bytes + _SPARE_BYTES <= free:
        with bindings.rehearsal(nbytes) as zeros:
            replays.run_at(run, interface, [zeros + offset for offset in offsets])
