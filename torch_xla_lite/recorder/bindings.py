"""Typed calls into the core. They go through ctypes, so no mode or transform can intercept them."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ..ir.layout import DTYPE_CODES, Layout
from ..ir.tape import Tape
from ..support.torch_internals import address_of, raised_in_callbacks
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


def install() -> None:
    _call("install", sum(1 << code for code in DTYPE_CODES.values()))


def start() -> None:
    """From now on a forked child cannot use the device."""
    _call("start")


def park_late_threads() -> None:
    """For the exit: a thread that comes back from native code can no longer abort the process."""
    _call("park_late_threads")


def park_before_unwinding() -> None:
    """Has this thread sleep where Python's exit would end it."""
    _call("park_before_unwinding")


def hand_over(raised: ctypes.c_int, awaited: ctypes.c_int, seconds: float) -> None:
    """Sets one flag, and spins without the GIL until the other is set or the time is up."""
    _function("hand_over")(ctypes.byref(raised), ctypes.byref(awaited), int(seconds * 1e6))


def claim(op: str) -> None:
    """Makes the recorder the op's kernel, ahead of any composite."""
    _call("claim", op.encode())


def claim_autocast(op: str, policy: int) -> None:
    _call("claim_autocast", op.encode(), policy)


def set_max_pending_ops(count: int) -> None:
    _call("set_max_pending_ops", count)


def take_unchecked() -> list[int]:
    """Whether a tape sealed since the last call, and the open one, leave a check to the device."""
    return list(_call("take_unchecked").tolist())


def leave_unchecked() -> None:
    """Says that the call just recorded has such a check."""
    _call("leave_unchecked")


def arm(armed: bool) -> None:
    """Has the next op cut before it is recorded, or withdraws that."""
    _call("arm", armed)


def begin_step() -> None:
    """Marks where an optimizer's updates start on the tape."""
    _call("begin_step")


def report_beginning() -> None:
    """Has the core call back once the tape has a few ops."""
    _call("report_beginning")


def upload_zeros(uploads: bool) -> None:
    """Has new tensors of zeros uploaded instead of recorded, or ends that."""
    _call("upload_zeros", uploads)


def forget_ops() -> None:
    _call("forget_ops")


def seal() -> tuple[int, int]:
    """Ends the tape. Gives one of the protocol's Endings, and a hash if the tape is for XLA."""
    raised: list[BaseException] = []
    token = raised_in_callbacks.set(raised)
    try:
        ending, tape = _call("seal").tolist()
    except RuntimeError as error:
        if not raised and str(error).startswith("KeyboardInterrupt"):  # As a callback began.
            raise KeyboardInterrupt from None
        if not raised:
            raise
    else:
        return ending, tape
    finally:
        raised_in_callbacks.reset(token)
    raise raised.pop()


def mark_worker() -> None:
    _call("mark_worker")


def set_first_tier(
    is_on: bool,
    gpu: int,
    capability: int,
    first_report: int,
    reports_reads: bool,
    keeps_shadows: bool,
) -> None:
    _call("set_first_tier", is_on, gpu, capability, first_report, reports_reads, keeps_shadows)


def expect(name: int, tape: Tape, static_sites: np.ndarray | None, trial_runs: int) -> None:
    """Has the core leave to XLA the tapes like this one. With no sites, all that have its words."""
    sites = np.zeros(0, np.int64) if static_sites is None else static_sites
    lists = tape.words, tape.calls, np.sort(tape.live), sites, tape.offsets[sites]
    words = np.concatenate([part for x in lists for part in ([len(x)], x)]).astype(np.int64)
    _call("expect", name, static_sites is None, trial_runs, words.ctypes.data, len(words))


def withdraw(name: int) -> None:
    _call("expect", name, False, 0, 0, 0)


def expect_bucket(name: int, trial_runs: int, words: np.ndarray) -> None:
    _call("expect_bucket", name, trial_runs, words.ctypes.data, len(words))


def withdraw_bucket(name: int) -> None:
    _call("expect_bucket", name, 0, 0, 0)


def note_stored(start: int) -> None:
    _call("note_stored", start)


class PlanWords(NamedTuple):
    """A plan as the core encodes it. `ranges` are those of the scalars that it has checked."""

    structure: int
    key: list[int]
    results: list[int]
    answer: list[int]
    ranges: list[list[int]]


def describe_plan(plan_id: int) -> PlanWords:
    words = iter(_call("describe_plan", plan_id).tolist())
    if (structure := next(words, None)) is None:
        raise LookupError("the core no longer has the plan of one of its ops")
    key, results, answer, *ranges = (list(islice(words, length)) for length in words)
    return PlanWords(structure, key, results, answer, ranges)


def totals() -> list[int]:
    return list(_call("totals").tolist())


def wait_for_kernels() -> None:
    _call("wait_for_kernels")


def free_retired(all_finished: bool) -> None:
    """For when a launch has finished: frees PyTorch's memory that XLA can no longer be using."""
    _call("age_retired", all_finished)


def refit(gpu: int, address: int, elements: Layout, shape: Sequence[int]) -> int:
    """Copies the elements at this address to the start of a new DLManagedTensor."""
    words = np.array([*elements.words(), len(shape), *shape], np.int64)
    return int(_call("refit", gpu, address, words.ctypes.data, len(words))[0])


def forget_shadows() -> None:
    _call("forget_shadows")


def open_pool(gpu: int) -> list[int]:
    """Gives the addresses of an allocator's two functions."""
    return list(_call("open_pool", gpu).tolist())


def pool_figures(gpu: int, resets_peak: bool = False, trims: bool = False) -> list[int]:
    return list(_call("pool_figures", gpu, resets_peak, trims).tolist())


def owned_bytes() -> list[int]:
    """What tensors hold of PyTorch's own memory, and its peak since the last call."""
    return list(_call("owned_bytes").tolist())


def address_of_custom_call() -> int:
    return ctypes.cast(_library.xla_lite_call_aten, ctypes.c_void_p).value or 0


def show_integers(integers: np.ndarray, verifies: bool) -> None:
    """To the custom calls of this thread's next launch."""
    _call("show_integers", integers.ctypes.data, len(integers), verifies)


def open_mailbox(gpu: int) -> None:
    _call("open_mailbox", gpu)


def await_mail(ticket: int, seconds: float) -> np.ndarray:
    """The mailbox's words once it has this ticket or its negation, or none when the time is up."""
    return _call("await_mail", ticket, int(seconds * 1e6))


def skip_destructors() -> None:
    _call("skip_destructors")


def collect() -> bool:
    """Queues the dead and the new buffers alone, and says whether there were any."""
    return bool(_call("collect")[0])


def next_tape() -> Tape | None:
    packed = _call("next_tape")
    return Tape.unpack(packed) if len(packed) else None


def snapshot(results: Sequence[torch.Tensor]) -> Tape:
    """The current tape, which goes on. `live` and the last offsets describe `results`."""
    addresses = (ctypes.c_int64 * len(results))(*map(address_of, results))
    return Tape.unpack(_call("snapshot", addresses, len(results)))


class Place(NamedTuple):
    """Where a non-empty tensor's elements are. `held` is None while its storage has no type."""

    pending: bool
    buffer: int
    offset: int
    covers_storage: bool
    held: Layout | None


def locate(tensor: torch.Tensor, seals: bool = False) -> Place:
    """With `seals` the tape ends if the tensor is pending, so that it has a buffer."""
    pending, buffer, offset, covers, *held = _call("locate", address_of(tensor), seals).tolist()
    return Place(bool(pending), buffer, offset, bool(covers), _layout(*held))


@functools.lru_cache(256)
def _layout(*words: int) -> Layout | None:
    return Layout.read(iter(words)) if words else None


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
