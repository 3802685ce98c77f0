"""Lowers and compiles on threads of our own.

They have a large stack and none of the user's JAX context, and a wait for one can be interrupted.
"""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

import torch

from ..core import bindings
from ..support import stages
from ..support.torch_internals import is_profiling
from . import backend
from .shield import collector, interruptible, shielded, without_import_lock

T = TypeVar("T")

_DONE = object()
_STACK_BYTES = 64 << 20  # XLA's passes recurse along long chains of ops.
_NICENESS = 10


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


@shielded
def as_compiler(function: Callable[[], T]) -> T:
    bindings.set_compiler_thread(True)
    try:
        with backend.our_settings():
            return function()
    finally:
        bindings.set_compiler_thread(False)


@contextmanager
def open_to_finalizers() -> Iterator[None]:
    """For a compiler's thread that waits long. The collector runs meanwhile, perhaps here."""
    bindings.set_compiler_thread(False)
    collector.resume()
    try:
        yield
    finally:
        collector.pause()
        bindings.set_compiler_thread(True)


class Job(Generic[T]):
    """A function that is running on a thread of its own."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outcome: list[Any] = []  # Its result, and its error.
        self.has_been_taken = False
        listener = self._events.put if is_profiling() else None

        def run() -> None:
            stages.listener.set(listener)
            try:
                self._outcome = [as_compiler(function), None]
            except BaseException as error:
                self._outcome = [None, error]
            self._events.put(_DONE)

        if not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):
                start_thread(run, "xla_lite lowering")
                return
        run()  # An exiting Python starts no thread, but a finalizer may still read a tensor.

    def wait(self) -> T:
        # The profiler sees only the user's threads, so the job's stages are replayed here.
        ranges: list[AbstractContextManager[Any]] = []
        while not (self._outcome and self._events.empty()):
            with without_import_lock(), interruptible():
                event = self._events.get()
            if isinstance(event, str):
                ranges.append(torch.profiler.record_function(f"xla_lite::{event}"))
                ranges[-1].__enter__()
            elif event is None and ranges:
                ranges.pop().__exit__(None, None, None)
        self.has_been_taken = True
        if self._outcome[1] is not None:
            # No name may hold it: a cycle through the traceback would keep tensors alive.
            raise self._outcome.pop()
        result: T = self._outcome[0]
        return result


@shielded
def run_to_the_end(function: Callable[[], T]) -> T:
    """On a job's thread, with a wait that no signal ends."""
    return shielded(Job(function).wait)()


class CaptureGate:
    """XLA's autotuner, and the loading of kernels, may wait for the whole GPU. That fails while any
    stream is being captured."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0  # Guarded by _lock, which a capture holds throughout.

    @contextmanager
    def closed(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1

    @contextmanager
    def capturing(self) -> Iterator[bool]:
        """Says whether a capture may start now."""
        with self._lock:
            yield not self._users


capture_gate = CaptureGate()


def compile_politely(lowered: Any, options: dict[str, Any]) -> Any:
    """At a low priority. Lowering cannot have that, as it would keep the GIL from the program."""
    outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run() -> None:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        try:
            with backend.our_settings():
                outcome.put(lowered.compile(options))
        except Exception as error:
            outcome.put(error)

    start_thread(run, "xla_lite XLA")
    with open_to_finalizers():
        result = outcome.get()
    if isinstance(result, Exception):
        raise result
    return result
