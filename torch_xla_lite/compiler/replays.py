"""Makes an executable one that the core can replay. See Note [Capturing a program] there."""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import bindings
from ..ir.nodes import Target
from ..lowerings.lazy import jax
from ..support import jax_internals
from ..support.pacing import with_pauses
from ..support.settings import config
from . import backend, dlpack, ffi

# Others may wait for the GPU, or use memory that XLA frees after the launch.
_KNOWN_CALLS = re.compile(
    r"__cublas\$(gemm|lt\$matmul(\$f8)?)|__cudnn\$.*|__cub\$.*|xla\.gpu\.ext\.cub_.*"
    r"|__gpu\$(TopK|xla\.gpu\.triton)|AllocateBuffer|xla_lite_.*"
)
_HOST_DECIDES = re.compile(
    r" (conditional|fft|infeed|outfeed|send|recv)\(|\"(dynamic_address_computation)\""
)
_MOST_ITERATIONS = 4096  # Each is captured.

ALIGNMENT = 512  # That of PyTorch's allocator. Libraries choose their kernels by it.
_FIRST_SHIFT = 4097  # Placeholders move by odd multiples, which nothing else is likely to.
_MOST_RUNS, _MOST_PADS, _PAD_BYTES = 6, 512, 32 << 20


class RunFailed(RuntimeError):
    """XLA could not run the executable at all."""


def lower(function: Callable[..., Any], arguments: Sequence[Any], donated: int) -> Any:
    """Lowers `function` with one more donated argument for each result that reuses no input, so
    that all of its buffers but the scratch are wherever we put them."""
    inner = jax.jit(function)
    sharding = jax.sharding.make_single_device_sharding(backend.device())
    fresh = jax.eval_shape(inner, *arguments)[donated:]
    homes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in fresh]

    def xla_lite(*given: Any) -> Any:
        results = inner(*given[: len(arguments)])
        return _with_ending(results) if backend.platform() == "cuda" else results

    places = [*range(2, 2 + donated), *range(len(arguments), len(arguments) + len(homes))]
    return jax.jit(xla_lite, keep_unused=True, donate_argnums=places).lower(*arguments, *homes)


def _with_ending(results: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Passes the results through the custom call that brackets a capture."""
    ffi.register()
    call = jax.ffi.ffi_call(
        ffi.ENDING,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        has_side_effect=True,
        input_output_aliases={i: i for i in range(len(results))},
    )
    return tuple(call(*results))


def is_captured(target: Target) -> bool:
    return target.is_replayed and target.platform == "cuda" and config.replay


def obstacle_in(optimized_hlo: str) -> str | None:
    """What keeps a program from being captured."""
    for target in set(re.findall(r'custom_call_target="([^"]*)"', optimized_hlo)):
        if not _KNOWN_CALLS.fullmatch(target):
            return f"it calls {target}"
    if found := _HOST_DECIDES.search(optimized_hlo):
        return f"it has a {found[1] or found[2]}"
    loops = re.findall(r" while\(.*", optimized_hlo)
    counts = [re.search(r"known_trip_count\W+n\W+(\d+)", loop) for loop in loops]
    if not all(counts) or sum(int(count[1]) for count in counts if count) > _MOST_ITERATIONS:
        return "it has a long loop, or one whose length depends on data"
    return None


@dataclass(frozen=True)
class Interface:
    """How a program's arguments and results belong to its tape. The core's `Program` reads it.

    Attributes:
        scalars: the tape's integers, offsets and floats that the first two arguments pick.
        arguments: None for one of those two that it does not take.
        inputs: for each later argument, which of the tape's it is. The first are `donated`.
        slots: those of the results, but for the last, which has a word for each of the `checks`.
        has_only_preconditions: whether the recorder knows each check as its op's precondition.
        unverified: the results that hold nonsense if a check fails.
        posted: the results that are read early.
    """

    scalars: Sequence[np.ndarray]
    arguments: Sequence[jax.ShapeDtypeStruct | None]
    inputs: Sequence[int]
    donated: int
    results: Sequence[jax.ShapeDtypeStruct]
    slots: Sequence[int]
    checks: int
    has_only_preconditions: bool
    unverified: Collection[int]
    posted: Sequence[int]

    @property
    def buffers(self) -> list[jax.ShapeDtypeStruct | None]:
        """All that the executable takes."""
        return [*self.arguments, *self.results[self.donated :]]

    @property
    def buffer_bytes(self) -> list[int]:
        return list(map(_nbytes, self.buffers))

    @property
    def homes(self) -> list[int]:
        """Each result's place among those."""
        return [*range(2, 2 + self.donated), *range(len(self.arguments), len(self.buffers))]

    def words(self) -> list[int]:
        homes = self.homes
        words = bindings.lists(*self.scalars, self.buffer_bytes)
        words += [homes[-1], self.checks, self.has_only_preconditions]
        words += [len(self.posted) and 1 + len(self.posted), len(self.inputs)]
        for position, index in enumerate(self.inputs):
            argument = self.arguments[2 + position]
            assert argument is not None
            words += [index, position < self.donated, *bindings.lists(argument.shape)]
        words.append(len(self.slots))
        for place, slot in enumerate(self.slots):
            posted_word = 1 + self.posted.index(place) if place in self.posted else 0
            words += [slot, homes[place], place in self.unverified, posted_word]
            words += bindings.lists(self.results[place].shape)
        return words


def _nbytes(struct: jax.ShapeDtypeStruct | None) -> int:
    return 0 if struct is None else math.prod(struct.shape) * struct.dtype.itemsize


@functools.cache
def capturing_device() -> Any:
    """On a client of our own. Its stream has no one else's work, which a capture would swallow, and
    it allocates each buffer from the driver, which can then tell where the scratch is."""
    client = jax_internals.new_gpu_client(backend.gpu_ordinal(), allocator="platform")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))  # Its executables may go last at the exit.
    return client.local_devices()[0]


def run_at(run: Callable[..., Any], interface: Interface, addresses: Sequence[int]) -> None:
    """On the capturing device, with its buffers at these addresses."""
    placed = with_pauses(zip(interface.buffers, addresses, strict=True))
    device = capturing_device()
    arguments = [dlpack.placeholder(address, x, device) for x, address in placed if x is not None]
    try:
        results = jax.block_until_ready(run(arguments))
    except Exception as error:
        raise RunFailed(str(error)) from None
    found = [x.unsafe_buffer_pointer() for x in results]
    if found != [addresses[home] for home in interface.homes]:
        raise RuntimeError("XLA has not put its results where it was asked to")


def _capture(
    run: Callable[..., Any], interface: Interface, addresses: Sequence[int]
) -> list[range]:
    run_at(run, interface, addresses)
    return bindings.end_captured_run(list(zip(addresses, interface.buffer_bytes, strict=True)))


def pads_in(places: Sequence[range], allocate: Callable[[], Any], most: int) -> list[Any]:
    """Allocates until a pad lands in one of these places, and then frees those that have filled
    other holes. If none does, it keeps them all."""
    pads = []
    for _ in range(most):
        pads.append(allocate())
        if any(pads[-1].unsafe_buffer_pointer() in place for place in places):
            return pads[-1:]
    return pads


def link(guard: int, executable: Any, interface: Interface) -> tuple[object, int]:
    """Gives the guard its program, or raises. Returns the kernels' owner and the scratch's size."""
    device, sizes = capturing_device(), interface.buffer_bytes
    run, scratch, pads = executable.for_capture, executable.scratch_bytes, []
    results = [word for home in interface.homes for word in (home, sizes[home])]
    words = [*bindings.lists(results), *interface.words()]
    first = [ALIGNMENT * i for i in range(len(sizes))]
    second = [ALIGNMENT * (_FIRST_SHIFT + 3 * i) for i in range(len(sizes))]
    pad = jax.ShapeDtypeStruct((min(scratch, _PAD_BYTES),), np.uint8)
    with bindings.graph_capture(max(second[-1] + max(sizes), pad.size)) as block:

        def allocate() -> jax.Array:
            """A copy on the GPU is the quickest way to have XLA allocate."""
            source = dlpack.placeholder(block, pad, device)
            return jax.block_until_ready(jax.device_put(source, device, may_alias=False))

        allocations = _capture(run, interface, [block + offset for offset in first])
        places = [x for x in allocations if len(x) >= scratch]
        for attempt in range(_MOST_RUNS):
            if scratch:  # It has to move, so a pad takes its place.
                most = _most_pads(scratch) if places and scratch > _PAD_BYTES else 1
                pads += pads_in(places, allocate, most)
            _capture(run, interface, [block + offset for offset in second])
            needed = bindings.link_program(guard, scratch, attempt + 1 < _MOST_RUNS, words)
            if needed is not None:
                return run, needed
    raise AssertionError("the last attempt gives a program or raises")


def _most_pads(scratch: int) -> int:
    free, _ = bindings.gpu_memory(backend.gpu_ordinal())
    return max(min((free - scratch) // 2 // _PAD_BYTES, _MOST_PADS), 1)
