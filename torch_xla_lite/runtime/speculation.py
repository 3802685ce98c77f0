"""Speculative launches: starts a program while its tape is still being recorded.

After a read the device is idle, and would stay so until the next cut. A loop repeats its program,
and its buffers' ids, offsets and integers advance by constant steps, so the next run can be told
from the last three. Buffers never change, so a run that was told right has the cut's own results.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from ..compiler import backend
from ..compiler.function import GraphFunction
from ..ir.tape import Tape
from ..recorder import bindings
from ..support.counters import totals
from ..support.lru import Lru
from ..support.stages import stage
from .buffers import BufferTable
from .memory import Memory
from .programs import Program
from .worker import Worker

# A guess costs a second call on the worker, so a program must have many nodes, or large ones.
_MANY_NODES, _MANY_BYTES = 256, 256 << 20


def _numbers(tape: Tape) -> np.ndarray:
    return np.concatenate([np.array(tape.inputs, np.int64), tape.offsets, tape.integers])


@dataclass
class _Pattern:
    """The run that last came after some program, and how it differed from the one before it."""

    program: Program
    tape: Tape
    numbers: np.ndarray
    steps: np.ndarray | None = None
    repeats: int = 0
    repeats_needed: int = 1

    def fits(self, program: Program, tape: Tape) -> bool:
        return program is self.program and tape.floats.tobytes() == self.tape.floats.tobytes()

    def advance(self, tape: Tape) -> None:
        numbers = _numbers(tape)
        steps = numbers - self.numbers
        is_steady = self.steps is not None and np.array_equal(steps, self.steps)
        self.repeats = self.repeats + 1 if is_steady else 0
        self.tape, self.numbers, self.steps = tape, numbers, steps

    def hit(self) -> None:
        self.repeats_needed = max(1, self.repeats_needed - 1)

    def missed(self) -> None:
        self.repeats, self.repeats_needed = 0, 2 * self.repeats_needed

    def interrupted(self) -> None:
        self.repeats = 0

    def next_tape(self) -> Tape:
        assert self.steps is not None
        numbers, last = self.numbers + self.steps, self.tape
        first, second = len(last.inputs), len(last.inputs) + len(last.offsets)
        inputs, offsets, integers = numbers[:first], numbers[first:second], numbers[second:]
        return replace(last, inputs=inputs.tolist(), offsets=offsets, integers=integers)


@dataclass(frozen=True)
class _Guess:
    pattern: _Pattern
    tape: Tape
    results: Sequence[jax.Array]

    def is_right(self, program: Program, tape: Tape) -> bool:
        ours = self.tape
        return (
            self.pattern.fits(program, tape)
            and tape.inputs == ours.inputs
            and tape.offsets.tobytes() == ours.offsets.tobytes()
            and tape.integers.tobytes() == ours.integers.tobytes()
        )


def _runs_beside_the_host() -> bool:
    """On a CPU the program would only take the cores from the recording."""
    return backend.platform() != "cpu"


class Speculation:
    """All of this is on the worker."""

    def __init__(self, buffers: BufferTable, memory: Memory, worker: Worker) -> None:
        self._buffers, self._memory, self._worker = buffers, memory, worker
        self._patterns: Lru[GraphFunction, _Pattern] = Lru(16)  # By the program that comes before.
        self._previous: GraphFunction | None = None
        self._guess: _Guess | None = None

    def _expected(self) -> _Pattern | None:
        pattern = self._patterns.get(self._previous) if self._previous and not self._guess else None
        return pattern if pattern and pattern.repeats >= pattern.repeats_needed else None

    def expect_next(self) -> None:
        """For when the device has nothing to do."""
        if self._expected():
            bindings.report_beginning()

    def start(self, beginning: Tape) -> None:
        """Launches the expected run, if the tape has begun as that one would."""
        if (pattern := self._expected()) is None:
            return
        program, tape = pattern.program, pattern.next_tape()
        if (
            not tape.words.tobytes().startswith(beginning.words.tobytes())
            or tape.inputs[: len(beginning.inputs)] != beginning.inputs
            or self._memory.shortfall(program.executable.extra_bytes)
        ):
            return
        # An input may be missing, poisoned or of another type. If that matters, the cut says so.
        with stage("execute"), contextlib.suppress(Exception):
            arrays = [self._buffers[tape.inputs[index]].value for index in program.function.inputs]
            self._memory.note_launch(program.executable.extra_bytes)
            scalars = program.scalars(tape)
            self._worker.let_caller_go()
            results = program.executable.compiled(*scalars, *arrays)
            totals.executions += 1
            if results[-1].is_ready():
                results[-1].block_until_ready()  # It found no memory, but the cut may.
            self._guess = _Guess(pattern, tape, results)

    def claim(self, program: Program | None, tape: Tape) -> Sequence[jax.Array] | None:
        """This run's results, if it was launched on a guess. A wrong guess is dropped."""
        guess, self._guess = self._guess, None
        if guess is None:
            return None
        if program is None or not guess.is_right(program, tape):
            guess.pattern.missed()
            self._guess = guess
            self.abandon()  # Its inputs' memory must not be freed under it.
            return None
        totals.head_starts += 1
        guess.pattern.hit()
        return guess.results

    def abandon(self) -> None:
        """Waits for a run whose cut will never come."""
        guess, self._guess = self._guess, None
        if guess is not None:
            with contextlib.suppress(Exception):
                guess.results[-1].block_until_ready()

    def forget(self) -> None:
        self._patterns.clear()

    def note(self, program: Program, tape: Tape) -> None:
        """Learns from a run that has been launched."""
        previous, self._previous = self._previous, program.function
        if previous is None or not _runs_beside_the_host():
            return
        pattern = self._patterns.get(previous)
        if pattern and pattern.fits(program, tape):
            pattern.advance(tape)
        elif _is_suitable(program):
            needed = pattern.repeats_needed if pattern else 1
            self._patterns[previous] = _Pattern(
                program, tape, _numbers(tape), repeats_needed=needed
            )
        elif pattern:
            pattern.interrupted()


def _is_suitable(program: Program) -> bool:
    """Whether it runs for long enough, and a wrong guess costs nothing but time."""
    if program.function.donated or program.partitioning or program.padding:
        return False
    if not program.is_harmless or program.function.early:
        return False
    return len(program.function.graph.nodes) >= _MANY_NODES or program.nbytes >= _MANY_BYTES
