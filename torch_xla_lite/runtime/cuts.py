"""Cuts, on the user's threads: seal the tape, hand it to the worker, raise what is due."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from ..compiler.recompiles import RecompileLog
from ..recorder import bindings
from ..recorder.bindings import Place
from ..support import counters
from ..support.counters import observed, timed, totals
from ..support.locations import user_location
from ..support.lru import Lru
from ..support.protocol import Ending
from .background import BackgroundCompiler
from .early_reads import EarlyReads
from .errors import DeferredError, ErrorQueue, Scope
from .executor import Executor
from .launches import Launches
from .speculation import Speculation
from .worker import Job, Worker, uninterrupted

T = TypeVar("T")

_HOST_READ = "host read"


class Cuts:
    def __init__(
        self,
        worker: Worker,
        executor: Executor,
        launches: Launches,
        errors: ErrorQueue,
        speculation: Speculation,
        early_reads: EarlyReads,
        background: BackgroundCompiler,
        recompiles: RecompileLog,
    ) -> None:
        self._background, self._early_reads = background, early_reads
        self._worker, self._executor, self._launches = worker, executor, launches
        self._errors, self._speculation, self._recompiles = errors, speculation, recompiles
        self._seen: Lru[int, bool] = Lru(4096)
        self._previous: Job[None] | None = None
        self._is_awaiting_checks = False  # Stays set if Ctrl-C ends the wait.
        self.after_failure: list[Callable[[], None]] = []  # Called before its error is raised.

    def cut(self, reason: str) -> None:
        """Starts all that is pending. The host may record one more tape before it has to wait."""
        is_new = self._seal(reason)
        earlier, self._previous = self._previous, (job := self._worker.submit(self._executor.drain))
        if earlier is not None:
            earlier.wait()
        if is_new or job.profiled:
            job.wait()
        self.deliver()

    def sync(self, wait: bool = False) -> None:
        """Cuts now: starts all pending work, and with `wait` returns only once it has finished.

        It is never needed for correctness. It raises any error that has not been raised yet.
        """
        if not self._worker.is_running():
            bindings.seal()  # Nothing is pending, but a forked child is told why.
            return
        self.cut("sync")
        if wait:
            bindings.wait_for_kernels()
            self.finish()
        self.deliver(Scope.SYNC)

    def with_value(
        self, tensor: torch.Tensor, use: Callable[[Place, Any], T], reason: str = _HOST_READ
    ) -> T:
        """Calls `use` on the worker, with a non-empty tensor's place and its storage's value.

        A number that is read early is a NumPy array, and `use` is called on this thread.
        """
        place = bindings.locate(tensor)
        is_number = reason == _HOST_READ and place.held is not None and place.held.numel == 1
        may_be_early = is_number and self._early_reads.are_likely()
        if place.pending:
            (self.cut if may_be_early else self._seal)(reason)

        def job() -> Any:
            place, value = self._executor.look_up(tensor, for_host=reason == _HOST_READ)
            self._speculation.expect_next()
            return value if isinstance(value, DeferredError) else use(place, value)

        with observed("read", reason) if counters.observers else nullcontext():
            early = self._read_early(tensor) if may_be_early else None
            result: T | DeferredError = use(*early) if early else self._worker.call(job)
        self.deliver(first=result if isinstance(result, DeferredError) else None)
        assert not isinstance(result, DeferredError)
        return result

    def _read_early(self, tensor: torch.Tensor) -> tuple[Place, Any] | None:
        place, launch = bindings.locate(tensor), self._previous
        if place.pending or launch is None:  # Another thread may have written it since the cut.
            return None
        with timed("wait"):
            value = self._early_reads.await_value(place.buffer, launch)
        return None if value is None else (place, value)

    def await_checks(self, including_pending: bool = False) -> None:
        """Raises now what may come of the launches so far, and of the checks that the host could
        not make at their calls."""
        if not self._worker.is_running():
            return
        was_interrupted, self._is_awaiting_checks = self._is_awaiting_checks, True
        has_sealed, has_pending = bindings.take_unchecked()
        if cuts := has_pending and including_pending:
            self._seal("check")
            bindings.take_unchecked()
        if cuts or has_sealed or was_interrupted:
            self.finish()
        elif self._previous is not None:
            self._previous.wait()
        self._is_awaiting_checks = False
        self.deliver()

    def fail(self, error: DeferredError) -> None:
        """Raises it, together with whatever it causes in the work that is already recorded."""
        self._seal("error")
        self.finish()
        self._tidy_up()
        self._errors.raise_due(first=error)

    def finish(self) -> None:
        """Waits until every cut made so far has run. It neither cuts nor raises what is due."""
        self._after_all_tapes(self._launches.finish, self._speculation.expect_next)

    def catch_up(self) -> None:
        """Waits until every cut made so far has been launched."""
        if self._worker.is_running():
            self._after_all_tapes()

    def speculate(self) -> None:
        """For when the first few ops of a tape have been recorded."""
        bindings.collect()
        beginning = bindings.snapshot([])
        self._after_all_tapes(lambda: self._speculation.start(beginning))

    def release_dead_buffers(self) -> None:
        if bindings.collect() and (job := self._worker.submit(self._executor.drain)).profiled:
            job.wait()  # It may come upon a cut, whose stages belong in the profile.

    def shut_down(self) -> None:
        """XLA's threads must be idle when the interpreter exits. An unseen error is shown there."""
        if self._worker.is_running():
            bindings.park_late_threads()
            self._background.leave_behind()
            self._after_all_tapes(self._launches.finish, self._speculation.abandon)
            self._errors.raise_due(Scope.EXIT)

    def _after_all_tapes(self, *actions: Callable[[], None]) -> None:
        def job() -> None:
            for action in (self._executor.drain, *actions):
                action()

        self._worker.call(job)

    def _seal(self, reason: str) -> bool:
        """Says whether the tape is new, and so likely to compile."""
        self._launches.drop_donated()
        ending, tape = bindings.seal()
        if ending != Ending.EMPTY:
            totals.cuts[reason] += 1
        if ending != Ending.FOR_XLA:
            return False
        if is_new := not self._seen.get(tape):
            self._seen[tape] = True
            self._executor.note_cut(user_location())
        return is_new

    def deliver(self, scope: Scope = Scope.URGENT, first: DeferredError | None = None) -> None:
        """Raises what is due."""
        self._recompiles.warn()
        self._background.warn()
        if self._errors.any_urgent():
            # What is under way may fail for the same reason, and must not in the user's retry.
            self._seal("error")
            self.finish()
            bindings.forget_shadows()
            self._tidy_up()
        self._errors.raise_due(scope, first)

    @uninterrupted()
    def _tidy_up(self) -> None:
        for action in self.after_failure:
            action()
