"""A program: an executable, and how a tape's buffers and scalars become its arguments."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core import bindings
from ..ir.nodes import Call, Node
from ..ir.tape import Tape
from ..ir.task import Task
from ..ir.updates import Updates
from ..lowerings.lazy import jax
from . import backend, dlpack, jobs, rehearsals
from .executables import Executable
from .function import GraphFunction
from .padding.function import PaddedFunction
from .partitioning import Partitioning
from .replays import Interface, is_captured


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
    is_verified: bool = False
    _last_live: list[int] = field(default_factory=list)
    _last_places: list[int] = field(default_factory=list)
    _scalars: tuple[_ScalarArgument, ...] = field(
        default_factory=lambda: (_ScalarArgument(), _ScalarArgument())
    )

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
        graph, given = self.function.graph, self.executable.results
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

    def verify(self, task: Task) -> None:
        """Once, lowers a tape that has found this program, to see that it is the same."""
        tape = task.tape
        if self.padding or isinstance(self.function, PaddedFunction):
            self.is_verified = True
        elif not self.is_verified and tape.live == self.slots:
            self.is_verified = True
            self.executable.verify(self.function.like(task.graph, tape), tape, self.partitioning)

    def call(self, run: Callable[..., Any], tape: Tape, arrays: Sequence[jax.Array]) -> Any:
        """Calls the executable with the tape's scalars in front of these arrays."""
        if padding := self.padding:
            vectors = padding.function.scalars(tape, padding.sizes)
        else:
            vectors = self.function.scalars(tape)
        if self.partitioning:
            return run(*vectors, *arrays)
        scalars = [argument.of(v) for argument, v in zip(self._scalars, vectors, strict=True)]
        if homes := self.executable.homes:
            arrays = [*arrays, *dlpack.uninitialized(homes)]
        if not self.function.target.calls_aten:
            return run(*scalars, *arrays)
        with bindings.showing_scalars(*vectors):
            return run(*scalars, *arrays)

    def prepare(self) -> None:
        """Does the slow parts of making it a replay that need not be on the user's thread."""
        _ = self.unchecked
        executable = self.executable
        if is_captured(self.function.target) and not executable.obstacle:
            with jobs.capture_gate.closed(), contextlib.suppress(Exception):  # Linking will tell.
                run = executable.for_capture
                if executable.needs_rehearsal:
                    rehearsals.rehearse(run, self.interface(), executable.scratch_bytes)

    def interface(self) -> Interface:
        function = self.function
        checked = (function.graph.nodes[check.node] for check in self.executable.checks)
        return Interface(
            scalars=(function.integer_picks, function.dynamic_sites, function.float_picks),
            arguments=[*function.scalar_structs(), *function.input_structs()],
            inputs=function.inputs,
            donated=function.donated,
            results=self.executable.results,
            slots=[self.slots[given] for given in function.outputs],
            checks=len(self.executable.checks),
            has_only_preconditions=all(map(_has_only_a_precondition, checked)),
            unverified=self.unchecked if self.executable.checks else (),
            posted=function.early.outputs if function.early else (),
        )

    def serves(self, tape: Tape) -> bool:
        return self.places(tape.live) is not None and not len(self.moved_sites(tape))

    def places(self, live: list[int]) -> list[int] | None:
        """The output that each live slot is, or None if the program does not keep one of them."""
        if live != self._last_live:
            outputs = {self.slots[given]: i for i, given in enumerate(self.function.outputs)}
            if not outputs.keys() >= set(live):
                return None
            self._last_live, self._last_places = live, [outputs[slot] for slot in live]
        return self._last_places

    def at_sizes(self, sizes: Sequence[int], tape: Tape) -> "Program":
        """For one run of a bucket's program. An exact one has no sizes, and stays as it is."""
        if not isinstance(self.function, PaddedFunction):
            return self
        _ = self.places(tape.live), self.unchecked  # So that all copies have them.
        program = copy.copy(self)
        program.padding = Padding(self.function, sizes)
        return program

    def moved_sites(self, tape: Tape) -> np.ndarray:
        sites = self.function.static_sites
        moved: np.ndarray = sites[tape.offsets[sites] != self.function.static_offsets]
        return moved


def _has_only_a_precondition(node: Node) -> bool:
    kernel = node.kernel if isinstance(node, Call) else None
    return bool(kernel and kernel.is_aten and kernel.has_checks and not kernel.draws)


def moving_sites_among(programs: Iterable[Program], tape: Tape) -> set[int]:
    """The offsets that a further program of this tape should take as inputs."""
    moving: set[int] = set()
    for program in programs:
        moving.update(program.function.dynamic_sites.tolist())
        moving.update(program.moved_sites(tape).tolist())
    return moving
