"""Work on threads of its own, whose results a user's thread takes at its next cut."""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from ..compiler import backend, jobs
from ..compiler.shield import locked, without_import_lock
from ..core import bindings
from ..support.locations import Location
from ..support.pacing import pace_this_thread

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._finished: deque[Callable[[], None]] = deque()
        self._warnings: deque[tuple[str, Location]] = deque()
        self._has_warned = self._is_exiting = False

    def start(self, work: Callable[[], T], finish: Callable[[T | Exception], None]) -> None:
        def run() -> None:
            outcome: T | Exception
            pace_this_thread()
            try:
                outcome = jobs.as_compiler(work)
            except Exception as error:
                outcome = error.with_traceback(None)
            if not self._is_exiting:
                self._finished.append(lambda: finish(outcome))
                bindings.set_has_new_programs(True)

        alive = [thread for thread in self._threads if thread.is_alive()]
        self._threads = [*alive, jobs.start_thread(run, "xla_lite background")]

    def is_idle(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def wait(self) -> None:
        with without_import_lock():
            for thread in self._threads:
                thread.join()
        self.take_results()
        self.warn()

    @locked
    def take_results(self) -> None:
        """On a user's thread, so that ours never wait for the device lock."""
        bindings.set_has_new_programs(False)
        while self._finished:
            self._finished.popleft()()

    def warn_once(self, message: str, location: Location) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warnings.append((message, location))

    def warn(self) -> None:
        """Outside the shield, since the user's filters may turn a warning into an error."""
        backend.warn()
        while self._warnings:
            message, location = self._warnings.popleft()
            warnings.warn_explicit(message, UserWarning, *location)

    def leave_behind(self) -> None:
        """For the exit, which waits for no compile."""
        self._is_exiting = True
        if not self.is_idle():
            bindings.skip_destructors()
