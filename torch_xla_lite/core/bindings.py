"""Typed calls into the core. They go through ctypes, so no mode or transform can intercept them."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ..ir.layout import DTYPE_CODES, DTYPE_OF_CODE, Layout
from ..ir.plan import PlanWords
from ..ir.tape import Tape
from ..support.torch_internals import address_of, addresses_of, raised_in_callbacks
from .build import library_path

NO_BUFFER = 0


class _Reply(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("count", ctypes.c_int64))


path = library_path()
_library = ctypes.CDLL(str(path))


@functools.cache
def _function(name: str) -> Any:
    function = getattr(_library, f"xla_lite_{name}")
    function.restype = _Reply
    return function


def _call(name: str, *arguments: int | bytes | ctypes.Array) -> np.ndarray:
    reply = _function(name)(*[ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments])
    if reply.count < 0:
        raise RuntimeError(ctypes.string_at(reply.data).decode())
    return np.frombuffer(ctypes.string_at(reply.data, 8 * reply.count), np.int64)


def _call_with(name: str, *arguments: Any, words: Sequence[int] | np.ndarray) -> list[int]:
    array = np.asarray(words, np.int64)
    return list(_call(name, *arguments, array.ctypes.data, len(array)).tolist())


def _call_back(name: str, *arguments: int) -> np.ndarray:
    """For a function that may call Python. ctypes cannot carry a callback's exception."""
    raised: list[BaseException] = []
    token = raised_in_callbacks.set(raised)
    try:
        return _call(name, *arguments)
    except RuntimeError:
        if not raised:
            raise
    finally:
        raised_in_callbacks.reset(token)
    raise raised.pop()


def lists(*parts: Sequence[int] | np.ndarray) -> list[int]:
    """Each behind its length, as the core's `Reader::list` takes it."""
    return [word for part in parts for word in (len(part), *part)]


# The process. See exports/process.cpp.


def install() -> None:
    _call("install", sum(1 << code for code in DTYPE_CODES.values()))


def start() -> None:
    """From now on a forked child cannot use the device."""
    _call("start")


def claim(op: str) -> None:
    """Makes the recorder the op's kernel, ahead of any composite."""
    _call("claim", op.encode())


def claim_autocast(op: str, policy: int) -> None:
    _call("claim_autocast", op.encode(), policy)


class Settings(NamedTuple):
    """As in runtime.h. `gpu` is an ordinal, or -1 if PyTorch's kernels run on the CPU."""

    gpu: int
    cuda_capability: int
    max_pending_ops: int
    first_report: int
    has_first_tier: bool
    uses_torch_memory: bool
    keeps_shadows: bool
    reads_shadows: bool
    reports_reads: bool
    verifies: bool


def configure(settings: Settings) -> None:
    _call_with("configure", words=settings)


def lock_device(waits: bool = True) -> bool:
    return bool(_call("lock_device", waits)[0])


def unlock_device() -> None:
    _call("unlock_device")


def set_errors_are_due(are_due: bool) -> None:
    _call("set_errors_are_due", are_due)


def set_collector_is_paused(is_paused: bool) -> None:
    _call("set_collector_is_paused", is_paused)


def set_has_new_programs(has_any: bool) -> None:
    _call("set_has_new_programs", has_any)


def set_compiler_process(process: int) -> None:
    """The leader of a process group, which the core kills if a GPU runs out of memory. Or 0."""
    _call("set_compiler_process", process)


def set_compiler_thread(is_compiler: bool) -> None:
    """Such a thread gets an error if it uses the device."""
    _call("set_compiler_thread", is_compiler)


def counters() -> list[int]:
    return list(_call("counters").tolist())


def park_late_threads() -> None:
    """For the exit: a thread that comes back from native code can no longer abort the process."""
    _call("park_late_threads")


def park_before_unwinding() -> None:
    """Has this thread sleep where Python's exit would end it."""
    _call("park_before_unwinding")


def skip_destructors() -> None:
    _call("skip_destructors")


# Tapes, plans and cells. See exports/tapes.cpp.


def arm(is_armed: bool) -> None:
    """Has the next op cut before it is recorded, or withdraws that."""
    _call("arm", is_armed)


def begin_step(uploads_zeros: bool) -> None:
    """Marks where an optimizer's updates start. Zeros may be uploaded until the next `arm`."""
    _call("begin_step", uploads_zeros)


def take_unchecked() -> list[int]:
    """Whether a tape ended since the last call, and the open one, leave a check to the device."""
    return list(_call("take_unchecked").tolist())


def leave_unchecked() -> None:
    """Says that the call just recorded has such a check."""
    _call("leave_unchecked")


def end_tape() -> int:
    """Gives one of the protocol's Endings."""
    return int(_call_back("end_tape")[0])


def forget_ops() -> None:
    _call("forget_ops")


def describe_plan(plan_id: int) -> PlanWords:
    words = iter(_call("describe_plan", plan_id).tolist())
    if (structure := next(words, None)) is None:
        raise LookupError("the core no longer has the plan of one of its ops")
    key, results, answer, *ranges = (list(islice(words, length)) for length in words)
    return PlanWords(structure, key, results, answer, ranges)


def next_tape(jax_stream: int) -> Tape | None:
    packed = _call("next_tape", jax_stream)
    return Tape.unpack(packed) if len(packed) else None


def snapshot(results: Sequence[torch.Tensor]) -> Tape:
    """The current tape, which goes on. `live` and the last offsets describe `results`."""
    addresses = (ctypes.c_int64 * len(results))(*map(address_of, results))
    return Tape.unpack(_call("snapshot", addresses, len(results)))


class Place(NamedTuple):
    """Where a non-empty tensor's elements are. `held` is None while its storage has no type.

    One that `covers_storage` may be given another value, so its memory is not exposed.
    """

    pending: bool
    buffer: int
    offset: int
    covers_storage: bool
    held: Layout | None


def locate(tensor: torch.Tensor) -> Place:
    pending, buffer, offset, covers, *held = _call("locate", address_of(tensor)).tolist()
    return Place(bool(pending), buffer, offset, bool(covers), _layout(*held))


@functools.lru_cache(256)
def _layout(*words: int) -> Layout | None:
    return Layout.read(iter(words)) if words else None


def hand_over(tensor: torch.Tensor) -> None:
    """Gives a buffer to a tensor that is not pending. It comes with the next tape."""
    _call_back("hand_over", address_of(tensor))


def fusable_dtypes(length: int, tensors: Sequence[torch.Tensor]) -> list[torch.dtype]:
    """Empty unless these lists of that length are dense and alike, and share no memory."""
    codes = _call_with("fusable_dtypes", length, words=addresses_of(tensors))
    return [DTYPE_OF_CODE[code] for code in codes]


def forget_shadows() -> None:
    _call("forget_shadows")


def attach(tensor: torch.Tensor, buffer: int, typed: bool = True) -> None:
    """Makes `buffer` the value of a tensor that covers its storage."""
    _call("attach", address_of(tensor), buffer, typed)


@contextmanager
def separate_tape(records_fallbacks: bool) -> Iterator[None]:
    """Sends this thread's ops to a tape of their own, which is never run."""
    _call("begin_capture", records_fallbacks)
    try:
        yield
    finally:
        _call("end_capture")


# Guards and their programs. See exports/programs.cpp.


def add_known_kernel(function: int, integers: Sequence[int], description: Sequence[int]) -> None:
    """For later runs of a foreign function with such integers."""
    _call_with("add_known_kernel", function, words=[*lists(integers), *description])


def add_guard(name: int, trial_runs: int, words: np.ndarray) -> None:
    _call_with("add_guard", name, trial_runs, words=words)


def withdraw_guard(name: int) -> None:
    _call("withdraw_guard", name)


def trust_guard(name: int, calls: Sequence[int] = (), plans: Sequence[int] = ()) -> None:
    """The core no longer asks about a tape that has these plans at these calls."""
    _call_with("trust_guard", name, words=lists(calls, plans))


def note_stored(start: int) -> None:
    _call("note_stored", start)


def forget_hits() -> None:
    """And the cut points."""
    _call("forget_hits")


def runs_of_path(path: np.ndarray) -> int:
    return _call_with("runs_of_path", words=path)[0]


def is_cut_point(path: np.ndarray) -> bool:
    return bool(_call_with("is_cut_point", words=path)[0])


def cut_after(path: np.ndarray) -> None:
    _call_with("cut_after", words=path)


def cut_before(call: int) -> None:
    _call("cut_before", call)


def finish_replays(waits_for_all: bool = False) -> None:
    """Waits for their checks, or for all that is on the first tier's stream."""
    _call_back("finish_replays", waits_for_all)


def wait_for_kernels() -> None:
    _call("wait_for_kernels")


@contextmanager
def graph_capture(placeholder_bytes: int) -> Iterator[int]:
    """This thread's launches are captured. Gives the address of a block for their inputs."""
    address = int(_call("open_graph_capture", placeholder_bytes)[0])
    try:
        yield address
    finally:
        _call("close_graph_capture")


@contextmanager
def rehearsal(nbytes: int) -> Iterator[int]:
    """This thread's launches leave out our custom calls. Gives the address of a block of zeros."""
    address = int(_call("open_rehearsal", nbytes)[0])
    try:
        yield address
    finally:
        _call("close_rehearsal")


def end_captured_run(extents: Sequence[tuple[int, int]]) -> list[range]:
    """Gives the addresses of its other allocations: the scratch, and constants."""
    words = _call_with("end_captured_run", words=[word for extent in extents for word in extent])
    return [range(start, start + n) for start, n in zip(words[::2], words[1::2], strict=True)]


def link_program(name: int, scratch: int, may_try_again: bool, words: list[int]) -> int | None:
    """Gives the bytes of its scratch, or None if another run is needed."""
    return next(iter(_call_with("link_program", name, scratch, may_try_again, words=words)), None)


def link_host_program(name: int, function: Any, words: list[int]) -> None:
    """`function` is a C function, which the caller keeps alive. See `HostKernels`."""
    _call_with("link_host_program", name, function, words=words)


def reserve_scratch(nbytes: int) -> None:
    _call("reserve_scratch", nbytes)


def address_of_custom_call() -> int:
    return ctypes.cast(_library.xla_lite_custom_call, ctypes.c_void_p).value or 0


@contextmanager
def showing_scalars(integers: np.ndarray | None, floats: np.ndarray | None) -> Iterator[None]:
    """To the custom calls of this thread's launch."""
    spans = [(0, 0) if x is None else (x.ctypes.data, len(x)) for x in (integers, floats)]
    _call("show_scalars", *spans[0], *spans[1])
    try:
        yield
    finally:
        _call("show_scalars", 0, 0, 0, 0)


def relocations(*extents_and_arguments: Sequence[int]) -> list[int]:
    return _call_with("relocations", words=lists(*extents_and_arguments))


def order_moves(scratch_buffer: int, scratch_bytes: int, moves: Sequence[int]) -> list[int]:
    return _call_with("order_moves", scratch_buffer, scratch_bytes, words=moves)


# Memory. See exports/memory.cpp.


def torch_memory(resets_peak: bool = False) -> list[int]:
    """The bytes that are allocated, their peak, and those that are reserved."""
    return list(_call("torch_memory", resets_peak).tolist())


def empty_torch_cache() -> None:
    _call("empty_torch_cache")


def has_pool(gpu: int) -> bool:
    return bool(_call("has_pool", gpu)[0])


def keep_pool_memory(gpu: int) -> None:
    _call("keep_pool_memory", gpu)


def trim_pool(gpu: int) -> None:
    _call("trim_pool", gpu)


def gpu_memory(gpu: int) -> list[int]:
    """The bytes that XLA can still get, and the GPU's size."""
    return list(_call("gpu_memory", gpu).tolist())


def age_retired(all_have_finished: bool, waits_for_jax: bool) -> None:
    """For when a launch has finished: frees PyTorch's memory that XLA can no longer be using."""
    _call("age_retired", all_have_finished, waits_for_jax)


def array_at(address: int, elements: Layout, shape: Sequence[int] | None = None) -> int:
    """A DLManagedTensor: on that very memory, or with a `shape` on a padded copy."""
    words = [*elements.words(), *([] if shape is None else lists(shape))]
    return _call_with("array_at", address, words=words)[0]


def new_arrays(layouts: Sequence[Layout], jax_stream: int) -> list[int]:
    """A DLManagedTensor for each, on PyTorch's memory."""
    return _call_with("new_arrays", jax_stream, words=[x for each in layouts for x in each.words()])
