"""Programs by the tape that they came from: the path that a training step takes after the first."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..compiler import backend, executables, partitioning
from ..compiler.executables import Executable
from ..compiler.function import GraphFunction
from ..compiler.partitioning import Partitioning
from ..core.segment import Segment
from ..ir.nodes import Graph, Target
from ..locations import Location
from ..lru import Lru
from ..settings import config
from . import buffers

_VARIANTS_PER_TAPE = 8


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


@dataclass
class Program:
    """An executable, and which of its tape's slots its outputs are."""

    function: GraphFunction
    executable: Executable
    slots: Sequence[int]
    partitioning: Partitioning | None
    _last_live: list[int] = field(default_factory=list)
    _last_places: list[int] = field(default_factory=list)
    _scalars: tuple[_ScalarArgument, ...] = field(
        default_factory=lambda: (_ScalarArgument(), _ScalarArgument())
    )

    def scalars(self, segment: Segment) -> Sequence[Any]:
        """The first two arguments of a launch."""
        vectors = self.function.scalars(segment)
        if self.partitioning:
            return vectors
        return [argument.of(v) for argument, v in zip(self._scalars, vectors, strict=True)]

    def places(self, live: list[int]) -> list[int] | None:
        """The output that each live slot is, or None if the program does not keep one of them."""
        if live != self._last_live:
            outputs = {self.slots[given]: i for i, given in enumerate(self.function.outputs)}
            if not outputs.keys() >= set(live):
                return None
            self._last_live, self._last_places = live, [outputs[slot] for slot in live]
        return self._last_places

    def moved_sites(self, segment: Segment) -> np.ndarray:
        sites = self.function.static_sites
        moved: np.ndarray = sites[segment.offsets[sites] != self.function.static_offsets]
        return moved


@dataclass
class Family:
    """The programs of one tape. They differ in their outputs, and in which offsets are static."""

    programs: list[Program] = field(default_factory=list)
    sightings: int = 0

    def find(self, segment: Segment) -> Program | None:
        for program in reversed(self.programs):
            if program.places(segment.live) is not None and not len(program.moved_sites(segment)):
                return program
        return None

    def moving_sites(self, segment: Segment) -> set[int]:
        moving: set[int] = set()
        for program in self.programs:
            moving.update(program.function.dynamic_sites.tolist())
            moving.update(program.moved_sites(segment).tolist())
        return moving

    def add(self, program: Program) -> None:
        self.programs = [*self.programs[1 - _VARIANTS_PER_TAPE :], program]


_families: Lru[Any, Family] = Lru(executables.MAX_PROGRAMS)


def family_of(segment: Segment) -> Family:
    shardings = buffers.shardings(segment.inputs) if partitioning.has_mesh else None
    key = segment.words.tobytes(), config.donate, config.checks, shardings
    family = _families.get(key)
    if family is None:
        family = _families[key] = Family()
    return family


def target() -> Target:
    return Target(backend.platform(), config.checks)


def partitioning_of(function: GraphFunction, segment: Segment) -> Partitioning | None:
    if not partitioning.has_mesh:
        return None
    given = buffers.shardings([segment.inputs[index] for index in function.inputs])
    return partitioning.partition(function.graph, given)


def build(
    graph: Graph,
    slots: Sequence[int],
    segment: Segment,
    cut_at: Location,
    moving_sites: Collection[int] = (),
    donate: bool = False,
) -> Program:
    function = GraphFunction(graph, segment, target(), moving_sites, donate)
    split = partitioning_of(function, segment)
    return Program(function, executables.obtain(function, segment, split, cut_at), slots, split)
