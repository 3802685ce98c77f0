"""Has a background thread leave the GIL to the job for half of the time.

PyTorch lets go of the GIL in each op, and a thread that is busy in Python then keeps it for 5 ms.
Without pauses a step would last for as long as the work beside it does. Our long loops offer those
pauses themselves, as does each import. A hook on every call would make the work three times as
long, and from Python 3.12 on `sys.settrace` also halves the speed of all other threads.
"""

import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.025


class _Thread(threading.local):
    end_of_turn = math.inf
    turns = 0


_thread = _Thread()


def pace_this_thread() -> None:
    _thread.end_of_turn = time.perf_counter() + _TURN_SECONDS


def _is_paced() -> bool:
    return _thread.end_of_turn < math.inf


def pause_if_due() -> None:
    if time.perf_counter() > _thread.end_of_turn:
        _thread.turns += 1
        time.sleep(_TURN_SECONDS)
        pace_this_thread()


def seconds_with_gil() -> float:
    """Of this thread. A long call into XLA, which lets go of it, counts as one turn."""
    return min(_thread.turns * _TURN_SECONDS, time.thread_time())


def with_pauses(items: Iterable[T]) -> Iterable[T]:
    """For a loop over a whole tape or graph."""
    return _pausing(items) if _is_paced() else items


def _pausing(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        yield item
        pause_if_due()


@contextmanager
def pauses_at_calls() -> Iterator[None]:
    """For long work in JAX's code, which offers none."""
    if not _is_paced():
        yield
        return
    usual = sys.getprofile()
    sys.setprofile(lambda *_: pause_if_due())
    try:
        yield
    finally:
        sys.setprofile(usual)
