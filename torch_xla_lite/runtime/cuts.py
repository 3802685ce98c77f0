"""Cuts, on the user's threads: seal the tape, hand it to the worker, raise what is due."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..compiler import recompiles
from ..core import bindings
from ..core.bindings import Place
from ..counters import totals
from ..locations import user_location
from . import buffers, executor, failures, head_starts, launches, worker
from .failures import Failure

T = TypeVar("T")

_HOST_READ = "host read"
_MAX_SEEN = 4096
_seen: set[int] = set()
_previous: worker.Job[None] | None = None


def _seal(reason: str, drop_plans: bool = False) -> bool:
    """Says whether the tape is new, and so likely to compile."""
    buffers.husks.clear()
    tape = bindings.seal(drop_plans)
    if tape is None:
        return False
    totals.cuts[reason] += 1
    if tape in _seen:
        return False
    if len(_seen) >= _MAX_SEEN:
        _seen.clear()
    _seen.add(tape)
    executor.cut_at = user_location()
    return True


def _deliver(including_quiet: bool = False, first: Failure | None = None) -> None:
    while recompiles.warnings_due:
        message, location = recompiles.warnings_due.popleft()
        warnings.warn_explicit(message, UserWarning, *location)
    if failures.any_urgent():
        # What is under way may fail for the same reason, and must not do so in the user's retry.
        _seal("error")
        finish()
    failures.raise_due(including_quiet, first)


def fail(failure: Failure) -> None:
    """Raises it, together with whatever it causes in the work that is already recorded."""
    _seal("error")
    finish()
    failures.raise_due(first=failure)


def cut(reason: str, drop_plans: bool = False) -> None:
    """Starts all that is pending. The host may record one more segment before it has to wait."""
    global _previous
    is_new = _seal(reason, drop_plans)
    earlier, _previous = _previous, (job := worker.submit(executor.drain))
    if earlier is not None:
        earlier.wait()
    if is_new or job.profiled:
        job.wait()
    _deliver()


def sync(wait: bool = False) -> None:
    """Cuts now: starts all pending work, and with `wait` returns only once it has finished.

    It is never needed for correctness. It raises any error that has not been raised yet.
    """
    if not worker.is_running():
        bindings.seal()  # Nothing is pending, but a forked child is told why.
        return
    cut("sync")
    if wait:
        finish()
    _deliver(including_quiet=True)


def finish() -> None:
    """Waits until every cut made so far has run. It neither cuts nor raises what is due."""

    def job() -> None:
        executor.drain()
        launches.finish()
        _expect_next()

    worker.call(job)


def _expect_next() -> None:
    """On the worker, once the device has nothing to do."""
    if head_starts.is_possible():
        bindings.report_beginning()


def give_head_start() -> None:
    """For when the first few ops of a tape have been recorded."""
    bindings.collect()
    beginning = bindings.snapshot([])

    def job() -> None:
        executor.drain()
        head_starts.start(beginning)

    worker.call(job)


def catch_up() -> None:
    """Waits until every cut made so far has been launched."""
    if worker.is_running():
        worker.call(executor.drain)


def release_dead_buffers() -> None:
    if bindings.collect() and (job := worker.submit(executor.drain)).profiled:
        job.wait()  # It may come upon a cut, whose stages belong in the profile.


def with_value(tensor: torch.Tensor, use: Callable[[Place, Any], T], reason: str = _HOST_READ) -> T:
    """Calls `use` on the worker, with a non-empty tensor's place and its storage's value."""
    if bindings.locate(tensor).pending:
        _seal(reason)

    def job() -> Any:
        place, value = executor.look_up(tensor, for_host=reason == _HOST_READ)
        _expect_next()
        return value if isinstance(value, Failure) else use(place, value)

    result: T | Failure = worker.call(job)
    _deliver(first=result if isinstance(result, Failure) else None)
    assert not isinstance(result, Failure)
    return result


def shut_down() -> None:
    """XLA's threads must be idle when the interpreter exits. An unseen error is shown there."""
    if worker.is_running():
        bindings.park_late_threads()
        finish()
        worker.call(head_starts.abandon)
        failures.raise_due()
