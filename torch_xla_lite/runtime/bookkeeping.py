"""Runs a graph's bookkeeping on the host, if that is all that keeps its program from repeating.

A decoding loop with a static cache is the case in point: the model's shapes are fixed, but the
token ids, the positions and the padding mask grow by one with each step.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..compiler import partitioning
from ..compiler.function import GraphFunction
from ..core.segment import Segment
from ..counters import totals
from ..ir.bookkeeping import Parts, separate
from ..ir.nodes import Call, Graph, Input
from ..locations import Location
from ..lru import Lru
from ..settings import config
from ..stages import stage
from . import buffers, eager, failures, launches, programs
from .failures import Failure

_HOST = torch.device("cpu")


class _Tape:
    """One tape with its offsets and outputs. Nearly all is worked out only if its ops recur."""

    def __init__(self, graph: Graph, segment: Segment) -> None:
        self.graph, self._segment = graph, segment
        self.ops = tuple([node.kernel.name for node in graph.nodes if isinstance(node, Call)])
        self.program: programs.Program | None = None

    @functools.cached_property
    def parts(self) -> Parts | None:
        return separate(self.graph, len(self._segment.inputs))

    @functools.cached_property
    def host_layouts(self) -> list[Any]:
        on_host = (*self.parts.before, *self.parts.after) if self.parts else ()
        return [self.graph.nodes[index].layout for index in on_host]

    @functools.cached_property
    def body_digest(self) -> str | None:
        assert self.parts is not None
        return GraphFunction(self.parts.body, self._segment, programs.target()).digest()

    def differs_only_in_bookkeeping(self, other: "_Tape") -> bool:
        if not (self.parts and other.parts) or self.host_layouts == other.host_layouts:
            return False
        return self.body_digest is not None and self.body_digest == other.body_digest


_latest: Lru[tuple[str, ...], _Tape] = Lru(16)  # By its ops.
_separated: Lru[Any, _Tape] = Lru(1024)


def run(graph: Callable[[], Graph], segment: Segment, cut_at: Location) -> bool:
    """False, with nothing changed, if the graph should be compiled as a whole."""
    if partitioning.has_mesh:
        return False
    identity = segment.words.tobytes(), segment.offsets.tobytes(), tuple(segment.live)
    key = identity, config.donate, config.checks
    tape = _separated.get(key) or _Tape(graph(), segment)
    earlier, _latest[tape.ops] = _latest.get(tape.ops), tape
    with stage("lookup"):
        if earlier is None or not tape.differs_only_in_bookkeeping(earlier):
            return False
    _separated[key] = tape
    temporaries: list[int] = []
    try:
        return _run_parts(tape, segment, cut_at, temporaries)
    finally:
        buffers.drop(temporaries)


def _run_parts(tape: _Tape, segment: Segment, cut_at: Location, temporaries: list[int]) -> bool:
    graph, parts = tape.graph, tape.parts
    assert parts is not None
    values: dict[int, Any] = {}
    if _evaluate(graph, parts.before, segment, values):
        return False  # The whole program reports the error, and holds back what depends on it.
    temporaries += [buffers.add(_uploaded(values[index])) for index in parts.handed_in]
    inputs, dead = segment.inputs + temporaries, segment.dead_inputs + temporaries
    widened = replace(segment, inputs=inputs, dead_inputs=dead)
    handed_out = [buffers.add(None) for _ in parts.handed_out]
    temporaries += handed_out

    outputs = [segment.first_output + place for place in parts.body_outputs] + handed_out
    slots = list(range(len(outputs)))
    if tape.program is None:
        tape.program = programs.build(parts.body, slots, widened, cut_at, donate=config.donate)
    places = tape.program.places(slots)
    assert places is not None
    launches.launch(tape.program, widened, dict(zip(outputs, places, strict=True)))
    totals.eager_runs += 1

    if handed_out:
        launches.finish()
    values.update(zip(parts.handed_out, map(_downloaded, handed_out), strict=True))
    for failure in _evaluate(graph, parts.after, segment, values):
        failures.report(failure, urgent=True)
    for place in sorted(set(range(len(graph.outputs))) - set(parts.body_outputs)):
        buffers.put(segment.first_output + place, _uploaded(values[graph.outputs[place][-1]]))
    return True


def _evaluate(
    graph: Graph, indices: Sequence[int], segment: Segment, values: dict[int, Any]
) -> list[Failure]:
    """Fills in these nodes' values. A failure, which is also returned, spoils its dependents."""
    found = []
    with stage("eager"):
        for index in indices:
            node = graph.nodes[index]
            operands = [values[operand] for operand in node.operands]
            if spoilt := [operand for operand in operands if isinstance(operand, Failure)]:
                values[index] = spoilt[0]
                continue
            try:
                if isinstance(node, Input):
                    values[index] = _downloaded(segment.inputs[node.index])
                else:
                    values[index] = eager.value_of(graph, node, operands, segment, _HOST)
            except Exception as error:
                where = getattr(node, "location", "an unknown line")
                message = f"{error} (the op was first recorded at {where})"
                values[index] = Failure(type(error), message)
                found.append(values[index])
    return found


def _downloaded(buffer: int) -> torch.Tensor | Failure:
    value = buffers.table[buffer]
    return value if isinstance(value, Failure) else torch.from_numpy(buffers.on_host(value).copy())


def _uploaded(value: torch.Tensor | Failure) -> Any:
    return value if isinstance(value, Failure) else buffers.to_device(value.numpy().copy())
