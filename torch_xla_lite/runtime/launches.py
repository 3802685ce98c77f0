"""Launches programs, and watches those in flight for failed checks and late errors."""

import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax

from ..compiler.function import GraphFunction
from ..compiler.guards import values_held
from ..core.segment import Segment
from ..counters import totals
from ..ir.nodes import Graph
from ..lowerings.context import PASSED
from ..settings import config
from ..stages import stage
from . import buffers, failures, memory
from .failures import Failure
from .programs import Program

_RUN_AHEAD = 2


@dataclass(frozen=True)
class _Launch:
    program: Program
    outputs: Mapping[int, int]  # By buffer, its place among the program's outputs.
    unchecked: set[int]  # The outputs that hold nonsense if a check fails.
    first_output: int
    witnesses: jax.Array


_in_flight: deque[_Launch] = deque()
_spoilable: weakref.WeakKeyDictionary[GraphFunction, set[int]] = weakref.WeakKeyDictionary()


def launch(
    program: Program,
    segment: Segment,
    outputs: Mapping[int, int],
    head_start: Sequence[jax.Array] | None = None,
) -> None:
    """Runs the program, unless it has had a head start, and puts its outputs into these buffers."""
    results = head_start or _execute(program, segment)
    if not config.donate:
        with stage("wait"):
            results[-1].block_until_ready()  # A late error must find the inputs still here.
    buffers.table.update(zip(outputs, [results[place] for place in outputs.values()], strict=True))
    if program.executable.checks:
        buffers.start_download(results[-1])
    unchecked = _unchecked(program, outputs)
    _in_flight.append(_Launch(program, outputs, unchecked, segment.first_output, results[-1]))


def _execute(program: Program, segment: Segment) -> Sequence[jax.Array]:
    function, executable = program.function, program.executable
    while len(_in_flight) >= _RUN_AHEAD:
        _finish_oldest(is_urgent=False)
    if memory.shortfall(executable.extra_bytes):
        finish()
        if reason := memory.shortfall(executable.extra_bytes):
            raise MemoryError(reason)
    memory.note_launch(executable.extra_bytes)
    with stage("execute"):
        inputs = [segment.inputs[index] for index in function.inputs]
        if split := program.partitioning:
            for position in split.spread:
                whole = buffers.table[inputs[position]]
                buffers.table[inputs[position]] = jax.device_put(whole, split.inputs[position])
        arrays = [buffers.table[buffer] for buffer in inputs]
        donatable = set(segment.dead_inputs) - buffers.shared
        if not donatable.issuperset(inputs[: function.donated]):
            for position in range(function.donated):
                if inputs[position] not in donatable:
                    arrays[position] = jax.device_put(arrays[position], may_alias=False)
        results: Sequence[jax.Array] = executable.compiled(*program.scalars(segment), *arrays)
        buffers.husks.append(arrays[: function.donated])
    totals.executions += 1
    return results


def await_checks(inputs: Sequence[int]) -> None:
    """Waits for the checks that these buffers depend on, which a later program cannot guard for."""
    while any(ahead.unchecked and not ahead.unchecked.isdisjoint(inputs) for ahead in _in_flight):
        _finish_oldest()


def finish(up_to_buffer: int | None = None) -> None:
    """Waits for the programs in flight, or for those that a buffer may depend on."""
    while _in_flight and (up_to_buffer is None or _in_flight[0].first_output <= up_to_buffer):
        _finish_oldest()


def _finish_oldest(is_urgent: bool = True) -> None:
    done = _in_flight.popleft()
    checks = done.program.executable.checks
    try:
        with stage("wait"):
            if not (is_urgent and checks):  # Or the download waits.
                buffers.wait_for(done.witnesses, is_urgent)
            witnesses = buffers.on_host(done.witnesses).tolist() if checks else []
    except Exception as error:
        _lose_everything(done, error)
        return
    failed = [(c, w) for c, w in zip(checks, witnesses, strict=True) if w != PASSED]
    if not failed:
        return
    (node, error_type, message), witness = failed[0]
    where = getattr(done.program.function.graph.nodes[node], "location", "an unknown line")
    text = f"{message.replace('{value}', str(witness))} (the op was first recorded at {where})"
    failure = Failure(error_type, text)
    failures.report(failure, urgent=True)
    spoilt, not_updated = _affected(done.program.function.graph, [c[0] for c, _ in failed])
    for buffer, place in done.outputs.items():
        if buffer in buffers.table and place in spoilt:
            buffers.put(buffer, failure)
        elif buffer in buffers.table and place in not_updated:
            buffers.not_updated.add(buffer)


def _affected(graph: Graph, checks: Iterable[int]) -> tuple[set[int], set[int]]:
    """The outputs that these nodes' checks spoil if they fail, and those that they keep as is."""
    dependents = graph.dependents(checks)
    spoilt, not_updated = set[int](), set[int]()
    for place, history in enumerate(graph.outputs):
        if history[-1] in dependents:
            (spoilt if values_held(graph, history)[0] in dependents else not_updated).add(place)
    return spoilt, not_updated


def _unchecked(program: Program, outputs: Mapping[int, int]) -> set[int]:
    function, checks = program.function, program.executable.checks
    if not checks:
        return set()
    if function not in _spoilable:
        _spoilable[function] = _affected(function.graph, [check[0] for check in checks])[0]
    places = _spoilable[function]
    return {buffer for buffer, place in outputs.items() if place in places} if places else set()


def _lose_everything(done: _Launch, error: Exception) -> None:
    failure = failures.while_running(error)
    failures.report(failure, urgent=True)
    for buffer in done.outputs:
        if buffer in buffers.table:
            buffers.put(buffer, failure)
