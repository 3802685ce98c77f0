"""A program: an executable, and how a tape's buffers and scalars become its arguments."""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..compiler import backend
from ..compiler.executables import Executable
from ..compiler.function import GraphFunction
from ..compiler.padding.function import PaddedFunction
from ..compiler.partitioning import Partitioning
from ..ir.nodes import Graph
from ..ir.tape import Tape
from ..ir.updates import Updates
from ..recorder import bindings
from ..support.settings import config
from .stored_tapes import StoredTape

_PER_TAPE = 8
_names = itertools.count()


class _ScalarArgument:
    """A vector of scalars, which stays on the device for as long as it repeats."""

    def __init__(self) -> None:
        self._last = b""
        self._uploaded: jax.Array | None = None

    def of(self, values: np.ndarray | None) -> np.ndarray | jax.Array | None:
        if values is None:
            return None
        if (content := values.tobytes()) != self._last:
            self._last, self._uploaded = content, None
            return values
        if self._uploaded is None:
            self._uploaded = jax.device_put(values, backend.device())
        return self._uploaded


@dataclass(frozen=True)
class Padding:
    """How a bucket's executable serves one tape.

    Attributes:
        is_usual: counts a run, and says whether the tape now deserves its exact program.
    """

    function: PaddedFunction
    sizes: Sequence[int]
    is_usual: Callable[[Hashable], bool] = lambda _: False


@dataclass
class Program:
    """An executable, and which of its tape's slots its outputs are."""

    function: GraphFunction
    executable: Executable
    slots: Sequence[int]
    partitioning: Partitioning | None
    padding: Padding | None = None
    _last_live: list[int] = field(default_factory=list)
    _last_places: list[int] = field(default_factory=list)
    _is_verified: bool = False
    _scalars: tuple[_ScalarArgument, ...] = field(
        default_factory=lambda: (_ScalarArgument(), _ScalarArgument())
    )

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(node.layout.nbytes for node in self.function.graph.nodes if node.layout)

    @functools.cached_property
    def is_harmless(self) -> bool:
        return self.function.graph.is_harmless()

    @functools.cached_property
    def unchecked(self) -> set[int]:
        """The outputs that hold nonsense if a check fails."""
        return self.affected_by([check.node for check in self.executable.checks])[0]

    def padded_shapes(self) -> Iterable[tuple[int, tuple[int, ...]]]:
        """The place and the true shape of each output that is padded."""
        if self.padding:
            return self.padding.function.padded_shapes(self.padding.sizes)
        return self._padded_logits

    @functools.cached_property
    def _padded_logits(self) -> list[tuple[int, tuple[int, ...]]]:
        graph, given = self.function.graph, self.executable.compiled.out_info
        shapes = (graph.layout(history[-1]).shape for history in graph.outputs)
        return [(place, x) for place, x in enumerate(shapes) if x != given[place].shape]

    def affected_by(self, checks: Sequence[int]) -> tuple[set[int], set[int]]:
        """The outputs that these nodes' checks poison if they fail, and those that stay as is."""
        graph, poisoned, kept = self.function.graph, set[int](), set[int]()
        stopped = Updates(graph).stopped_writes(checks)
        dependents, affected = graph.dependents(checks), graph.dependents([*checks, *stopped])
        for place, history in enumerate(graph.outputs):
            if (final := history[-1]) in affected:
                is_kept = final in dependents or final in stopped
                is_kept &= graph.values_held(history)[0] not in affected
                (kept if is_kept else poisoned).add(place)
        return poisoned, kept

    def verify(self, graph: Callable[[], Graph], tape: Tape) -> None:
        """Once, lowers a tape that has found this program, to see that it is the same."""
        if not self._is_verified and tape.live == self.slots and not self.padding:
            self._is_verified = True
            self.executable.verify(self.function.like(graph(), tape), tape, self.partitioning)

    def scalars(self, tape: Tape, ticket: int = 0) -> Sequence[Any]:
        """The first two arguments of this thread's next launch."""
        padding = self.padding
        vectors = (
            padding.function.scalars(tape, padding.sizes)
            if padding
            else self.function.scalars(tape)
        )
        if self.partitioning:
            return vectors
        if self.function.early and vectors[0] is not None:
            vectors[0][self.function.ticket_position] = ticket
        if self.function.target.calls_aten and vectors[0] is not None:
            bindings.show_integers(vectors[0], config.verify)
        return [argument.of(v) for argument, v in zip(self._scalars, vectors, strict=True)]

    def places(self, live: list[int]) -> list[int] | None:
        """The output that each live slot is, or None if the program does not keep one of them."""
        if live != self._last_live:
            outputs = {self.slots[given]: i for i, given in enumerate(self.function.outputs)}
            if not outputs.keys() >= set(live):
                return None
            self._last_live, self._last_places = live, [outputs[slot] for slot in live]
        return self._last_places

    def padded_by(self, padding: Padding, tape: Tape) -> "Program":
        """For one run. What is cached is worked out first, so that all copies have it."""
        _ = self.places(tape.live), self.unchecked
        program = copy.copy(self)
        program.padding = padding
        return program

    def moved_sites(self, tape: Tape) -> np.ndarray:
        sites = self.function.static_sites
        moved: np.ndarray = sites[tape.offsets[sites] != self.function.static_offsets]
        return moved


@dataclass
class Specializations:
    """The programs of one tape. They differ in their outputs, and in which offsets are static."""

    programs: list[Program] = field(default_factory=list)
    stored: list[StoredTape] = field(default_factory=list)  # Those that are still on disk.
    names: list[int] = field(default_factory=list)  # By which the core expects the tape.
    trial_runs: int = 0

    def find(self, tape: Tape) -> Program | None:
        for program in reversed(self.programs):
            if program.places(tape.live) is not None and not len(program.moved_sites(tape)):
                return program
        return None

    def moving_sites(self, tape: Tape) -> set[int]:
        moving: set[int] = set()
        for program in self.programs:
            moving.update(program.function.dynamic_sites.tolist())
            moving.update(program.moved_sites(tape).tolist())
        return moving

    def find_stored(self, tape: Tape) -> StoredTape | None:
        for stored in self.stored:
            static = stored.static_sites
            has_outputs = set(tape.live) <= set(stored.tape.live)
            if has_outputs and np.array_equal(tape.offsets[static], stored.tape.offsets[static]):
                return stored
        return None

    def add(self, program: Program) -> None:
        self.programs.append(program)

    def expect(self, tape: Tape, static_sites: np.ndarray | None) -> None:
        self.names.append(name := next(_names))
        bindings.expect(name, tape, static_sites, self.trial_runs)

    def withdraw(self) -> None:
        while self.names:
            bindings.withdraw(self.names.pop())

    def make_room(self) -> None:
        """A tape that keeps needing new programs starts over with its newest."""
        if len(self.programs) >= _PER_TAPE:
            del self.programs[: -_PER_TAPE // 2]
            self.withdraw()
