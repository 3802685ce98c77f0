"""Reads a loss while the rest of its step still runs.

Note [Early reads]
A loop that reads its loss would make host and device take turns. So a program copies such numbers
to a mailbox on the host as its backward pass starts, and then its launch's ticket. The reader waits
for that ticket alone, and goes on to record the next step. There is one mailbox, so what it held
counts only if no later launch has been promised since. In any doubt the read waits for the program.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..compiler import backend
from ..ir.layout import NUMPY_DTYPES, Layout
from ..ir.tape import Tape
from ..recorder import bindings
from .programs import Program
from .worker import Job

_RECENT_LAUNCHES = 4
_POLL_SECONDS = 0.0002


@dataclass
class _Promise:
    ticket: int
    numbers: Mapping[int, tuple[int, Layout]]  # By buffer, with the word that holds it.
    end: Any = None  # An array that is ready once the program has ended, even by a failure.


class EarlyReads:
    """The worker promises and withdraws. The user's threads wait."""

    def __init__(self) -> None:
        self._promise: _Promise | None = None
        self._ticket, self._launches_without = 0, _RECENT_LAUNCHES

    def are_likely(self) -> bool:
        return self._launches_without < _RECENT_LAUNCHES

    def launch(
        self, program: Program, tape: Tape, run: Callable[[int], Sequence[jax.Array]]
    ) -> Sequence[jax.Array]:
        """Promises what the program posts, and calls `run` with the ticket."""
        function = program.function
        if function.early is None:
            self._launches_without += 1
            return run(0)
        bindings.open_mailbox(backend.gpu_ordinal())
        words = {place: word for word, place in enumerate(function.early.outputs, 1)}
        numbers = {
            buffer: (words[place], function.graph.layout(function.graph.outputs[place][-1]))
            for buffer, place in zip(tape.outputs, program.places(tape.live) or (), strict=True)
            if place in words
        }
        self._ticket, self._launches_without = self._ticket + 1, 0
        self._promise = promise = _Promise(self._ticket, numbers)
        try:
            results = run(promise.ticket)
        except BaseException:
            self._promise = None
            raise
        promise.end = results[-1]
        return results

    def withdraw(self, end: jax.Array) -> None:
        """Once its program has ended, a buffer may be poisoned, or written by the first tier."""
        if self._promise and self._promise.end is end:
            self._promise = None

    def await_value(self, buffer: int, launch: Job[None]) -> np.ndarray | None:
        """None if it has to be read from its buffer. `launch` starts all that has been cut."""
        while True:
            is_launched, promise = launch.is_done, self._promise
            if promise is None or buffer not in promise.numbers:
                if is_launched:
                    return None
                time.sleep(_POLL_SECONDS)
                continue
            has_ended = promise.end is not None and promise.end.is_ready()
            if len(mail := bindings.await_mail(promise.ticket, 5 * _POLL_SECONDS)):
                if mail[0] != promise.ticket or self._promise is not promise:
                    return None
                word, layout = promise.numbers[buffer]
                return mail[word:].view(NUMPY_DTYPES[layout.dtype])[:1].reshape(layout.shape)
            if has_ended:
                return None
