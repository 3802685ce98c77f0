"""The one thread that compiles, launches and touches buffers.

Note [Thread ownership]
The user's threads record, seal tapes, upload, and raise errors. All else happens in jobs on the
worker, in the order of their submission. So a launch overlaps with the recording of the next step,
JAX's settings stay apart from the user's, and Ctrl-C, which reaches only the main thread, cannot
land in the middle of a cut. The core has one lock, and never waits for the GIL while it holds it.
"""

import ctypes
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

import torch

from ..compiler import backend
from ..recorder import bindings
from ..support import stages
from ..support.torch_internals import is_profiling

T = TypeVar("T")

_DONE = object()
# Those that programs handle. Ctrl-C is the first to be held and the last to be let go.
_SIGNALS: list[int] = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM")
]
_STACK_BYTES = 64 << 20  # XLA's passes recurse along long chains of ops.
_SPIN_SECONDS = 0.02
_CORES_TO_SPIN = 4


class Job(Generic[T]):
    def __init__(self, function: Callable[[], T], is_urgent: bool) -> None:
        self.profiled = is_profiling()
        self.flag = ctypes.c_int() if is_urgent else None  # Raised for a caller who spins.
        self._function: Callable[[], T] | None = function
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._result: Any = None
        self._error: BaseException | None = None
        self.is_done = False

    def run(self) -> None:
        function, self._function = self._function, None
        assert function is not None
        stages.listener.set(self._events.put if self.profiled else None)
        try:
            self._result = function()
        except BaseException as error:
            self._error = error
        del function
        self.announce_end()

    def announce_end(self) -> None:
        self.is_done = True
        self._events.put(_DONE)

    def release_caller(self) -> None:
        self.announce_end()
        if self.flag is not None:
            self.flag.value = 1

    def wait(self) -> T:
        """Raises the job's error, to the first who waits."""
        # The profiler sees only the user's threads, so the worker's stages are replayed here.
        ranges: list[AbstractContextManager[Any]] = []
        # An interrupt may have taken the last event from an earlier wait.
        while not (self.is_done and self._events.empty()):
            if (event := self._events.get()) is _DONE:
                break
            if event is not None:
                ranges.append(torch.profiler.record_function(f"xla_lite::{event}"))
                ranges[-1].__enter__()
            elif ranges:
                ranges.pop().__exit__(None, None, None)
        self._events.put(_DONE)  # For another thread that waits too.
        error, self._error = self._error, None
        if error is not None:
            try:
                raise error
            finally:
                del error  # A cycle through the traceback would keep the caller's tensors alive.
        result: T = self._result
        return result


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    def run() -> None:
        bindings.park_before_unwinding()
        target()

    usual = threading.stack_size(_STACK_BYTES)
    try:
        (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    finally:
        threading.stack_size(usual)
    return thread


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._has_work = ctypes.c_int()
        self._running: Job[Any] | None = None
        self._may_spin = False

    def _serve(self) -> None:
        """Runs the jobs. For a while after an urgent one, it spins between them."""
        awake_until = 0.0
        bindings.mark_worker()
        with backend.our_settings():
            while True:
                self._running = self._jobs.get()
                self._running.run()
                flag, self._running = self._running.flag, None  # The caller drops its result.
                if flag is not None:
                    awake_until = time.monotonic() + _SPIN_SECONDS
                if (seconds := awake_until - time.monotonic()) > 0 or flag is not None:
                    self._has_work.value = 0
                    seconds = seconds if self._jobs.empty() else 0
                    bindings.hand_over(
                        ctypes.c_int() if flag is None else flag, self._has_work, seconds
                    )

    def let_caller_go(self) -> None:
        """Ends the wait for this job, which from here on has no result and raises no error."""
        if self._running is not None and not self._running.profiled:
            self._running.release_caller()

    def start(self) -> None:
        if self._thread is not None:
            return
        # On a CPU the programs need the cores.
        self._may_spin = (
            backend.platform() != "cpu" and len(os.sched_getaffinity(0)) >= _CORES_TO_SPIN
        )
        self._thread = start_thread(self._serve, "xla_lite")

    def is_running(self) -> bool:
        """False before the device starts, and in a forked child."""
        return self._thread is not None and self._thread.is_alive()

    def submit(self, function: Callable[[], T], is_urgent: bool = False) -> Job[T]:
        """The caller spins for an urgent job, as waking it can take longer than a program runs."""
        job = Job(function, is_urgent and self._may_spin and not is_profiling())
        if threading.current_thread() is self._thread:
            raise RuntimeError("A lowering works on JAX arrays; it cannot use xla_lite tensors.")
        if sys.is_finalizing():  # Python has stopped the thread, but a `__del__` may still read.
            with backend.our_settings():
                job.run()
        elif self.is_running():
            self._jobs.put(job)
            if job.flag is None:
                self._has_work.value = 1
            else:
                bindings.hand_over(self._has_work, job.flag, _SPIN_SECONDS)
        else:
            raise RuntimeError("xla_lite has not started, or this process was forked after it had.")
        return job

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` on the worker, after all that was submitted before."""
        return self.submit(function, is_urgent=True).wait()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and other signals back until the end of a block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = {number: x for number in _SIGNALS if callable(x := signal.getsignal(number))}
    held: list[tuple[int, Any]] = []
    try:
        for number in usual:
            signal.signal(number, lambda number, frame: held.append((number, frame)))
        yield
    finally:
        for number in reversed(usual):
            signal.signal(number, usual[number])
        for number, frame in held:
            usual[number](number, frame)
