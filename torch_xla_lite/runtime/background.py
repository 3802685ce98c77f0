"""Compiles on a thread of its own, while the first tier goes on running the tape."""

import contextlib
import os
import queue
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from ..compiler import backend
from ..compiler.function import GraphFunction
from ..recorder import bindings
from ..support.locations import Location
from .ledger import Ledger
from .memory import Memory
from .programs import Program
from .runners import Task
from .worker import Worker, start_thread

_NICENESS = 10


class BackgroundCompiler:
    def __init__(self, memory: Memory, worker: Worker) -> None:
        self._memory, self._worker = memory, worker
        self._requests: queue.Queue[tuple[int, Task, Callable[[], None]]] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._failures: deque[tuple[str, Location]] = deque()
        self._has_failed = self._is_exiting = False
        self.ledger = Ledger()

    def request(self, name: int, task: Task, compile: Callable[[], None]) -> None:
        self.ledger.begin(name)
        self._requests.put((name, task, compile))
        self._thread = self._thread or start_thread(self._serve, "xla_lite compiler")

    def adopt(self, program: Program, on_worker: Callable[[], None]) -> None:
        """Ends a request. A program that needs more memory than the first tier does is no gain."""
        if not self._is_exiting and not self._memory.shortfall(program.executable.extra_bytes):
            self._worker.submit(on_worker).wait()

    def is_idle(self) -> bool:
        return not self._requests.unfinished_tasks

    def wait(self) -> None:
        self._requests.join()

    def warn(self) -> None:
        """On a user's thread."""
        while self._failures:
            message, location = self._failures.popleft()
            warnings.warn_explicit(message, UserWarning, *location)

    def leave_behind(self) -> None:
        """For the exit, which waits for no compile."""
        self._is_exiting = True
        self.ledger.save()
        if not self.is_idle():
            bindings.skip_destructors()

    def _serve(self) -> None:
        with backend.our_settings():
            while not self._is_exiting:
                name, task, compile = self._requests.get()
                self._compile(task, compile)
                self.ledger.settle(name)
                self._requests.task_done()

    def _compile(self, task: Task, compile: Callable[[], None]) -> None:
        try:
            compile()
        except Exception as error:
            if not (self._has_failed or self._is_exiting):
                self._has_failed = True
                reason = str(error).partition("\n")[0]
                message = (
                    f"xla_lite could not compile a program of {len(task.tape.calls)} ops, which "
                    f"stays on PyTorch's kernels: {reason}"
                )
                self._failures.append((message, task.cut_at))


def compile_politely(lowered: Any, function: GraphFunction) -> Any:
    """At a low priority. Lowering cannot have that, as it would keep the GIL from the program."""
    outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run() -> None:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        try:
            with backend.our_settings():
                outcome.put(lowered.compile(function.compiler_options()))
        except Exception as error:
            outcome.put(error)

    start_thread(run, "xla_lite XLA")
    if isinstance(result := outcome.get(), Exception):
        raise result
    return result
