"""Starts a program while its tape is still being recorded. All of this is on the worker.

After a read the device is idle, and would stay so until the next cut. A loop repeats its program,
and its buffers' ids, offsets and integers advance by constant steps, so the next run can be told
from the last three. Buffers never change, so a run that was told right has the cut's own results.
"""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from ..compiler import backend
from ..compiler.function import GraphFunction
from ..core.segment import Segment
from ..counters import totals
from ..lru import Lru
from ..stages import stage
from . import buffers, memory, worker
from .programs import Program

# A head start costs a second call on the worker, so a program must have many nodes, or large ones.
_MANY_NODES, _MANY_BYTES = 256, 256 << 20


def _numbers(segment: Segment) -> np.ndarray:
    return np.concatenate([np.array(segment.inputs, np.int64), segment.offsets, segment.integers])


@dataclass
class _Pattern:
    """The run that last came after some program, and how it differed from the one before it."""

    program: Program
    segment: Segment
    numbers: np.ndarray
    steps: np.ndarray | None = None
    repeats: int = 0
    repeats_needed: int = 1

    def fits(self, program: Program, segment: Segment) -> bool:
        return program is self.program and segment.floats.tobytes() == self.segment.floats.tobytes()

    def advance(self, segment: Segment) -> None:
        numbers = _numbers(segment)
        steps = numbers - self.numbers
        is_steady = self.steps is not None and np.array_equal(steps, self.steps)
        self.repeats = self.repeats + 1 if is_steady else 0
        self.segment, self.numbers, self.steps = segment, numbers, steps

    def next_segment(self) -> Segment:
        assert self.steps is not None
        numbers, last = self.numbers + self.steps, self.segment
        first, second = len(last.inputs), len(last.inputs) + len(last.offsets)
        inputs, offsets, integers = numbers[:first], numbers[first:second], numbers[second:]
        return replace(last, inputs=inputs.tolist(), offsets=offsets, integers=integers)


@dataclass(frozen=True)
class _Guess:
    pattern: _Pattern
    segment: Segment
    results: Sequence[jax.Array]

    def is_right(self, program: Program, segment: Segment) -> bool:
        ours = self.segment
        return (
            self.pattern.fits(program, segment)
            and segment.inputs == ours.inputs
            and segment.offsets.tobytes() == ours.offsets.tobytes()
            and segment.integers.tobytes() == ours.integers.tobytes()
        )


_patterns: Lru[GraphFunction, _Pattern] = Lru(16)  # By the program that comes before.
_suitable: weakref.WeakKeyDictionary[GraphFunction, bool] = weakref.WeakKeyDictionary()
_previous: GraphFunction | None = None
_guess: _Guess | None = None


def _runs_beside_the_host() -> bool:
    """On a CPU the program would only take the cores from the recording."""
    return backend.platform() != "cpu"


def _is_suitable(program: Program) -> bool:
    """Whether it runs for long enough, and a wrong guess costs nothing but time."""
    function, graph = program.function, program.function.graph
    if function.donated or program.partitioning:
        return False
    if function not in _suitable:
        nbytes = sum(node.layout.nbytes for node in graph.nodes if node.layout)
        is_long = len(graph.nodes) >= _MANY_NODES or nbytes >= _MANY_BYTES
        _suitable[function] = is_long and graph.is_harmless()
    return _suitable[function]


def _expected() -> _Pattern | None:
    pattern = _patterns.get(_previous) if _previous and not _guess else None
    return pattern if pattern and pattern.repeats >= pattern.repeats_needed else None


def is_possible() -> bool:
    return _expected() is not None


def start(beginning: Segment) -> None:
    """Launches the expected run, if the tape has begun as that one would."""
    global _guess
    if (pattern := _expected()) is None:
        return
    program, segment = pattern.program, pattern.next_segment()
    if (
        not segment.words.tobytes().startswith(beginning.words.tobytes())
        or segment.inputs[: len(beginning.inputs)] != beginning.inputs
        or memory.shortfall(program.executable.extra_bytes)
    ):
        return
    # An input may be missing, spoilt or of another type. If that matters, the cut will say so.
    with stage("execute"), contextlib.suppress(Exception):
        arrays = [buffers.table[segment.inputs[index]] for index in program.function.inputs]
        memory.note_launch(program.executable.extra_bytes)
        scalars = program.scalars(segment)
        worker.let_caller_go()
        results = program.executable.compiled(*scalars, *arrays)
        totals.executions += 1
        if results[-1].is_ready():
            results[-1].block_until_ready()  # It found no memory, but the cut may.
        _guess = _Guess(pattern, segment, results)


def claim(program: Program | None, segment: Segment) -> Sequence[jax.Array] | None:
    """This run's results, if it has had a head start. A wrong guess is dropped."""
    global _guess
    guess, _guess = _guess, None
    if guess is None:
        return None
    if program is None or not guess.is_right(program, segment):
        guess.pattern.repeats, guess.pattern.repeats_needed = 0, 2 * guess.pattern.repeats_needed
        return None
    totals.head_starts += 1
    guess.pattern.repeats_needed = max(1, guess.pattern.repeats_needed - 1)
    return guess.results


def abandon() -> None:
    """Waits for a run whose cut will never come."""
    global _guess
    guess, _guess = _guess, None
    if guess is not None:
        with contextlib.suppress(Exception):
            guess.results[-1].block_until_ready()


def note(program: Program, segment: Segment) -> None:
    """Learns from a run that has been launched."""
    global _previous
    previous, _previous = _previous, program.function
    if previous is None or not _runs_beside_the_host():
        return
    pattern = _patterns.get(previous)
    if pattern and pattern.fits(program, segment):
        pattern.advance(segment)
    elif _is_suitable(program):
        needed = pattern.repeats_needed if pattern else 1
        _patterns[previous] = _Pattern(program, segment, _numbers(segment), repeats_needed=needed)
    elif pattern:
        pattern.repeats = 0
