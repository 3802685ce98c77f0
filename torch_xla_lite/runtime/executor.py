"""Runs the segments that the core has sealed, in order. All of this is on the worker."""

import functools
from typing import Any

import torch

from ..compiler import backend, partitioning
from ..core import bindings
from ..core.bindings import NO_BUFFER, Place
from ..core.segment import Segment
from ..counters import totals
from ..ir.builder import Builder
from ..ir.nodes import Graph, Input
from ..ir.plan import plans
from ..locations import Location
from ..settings import config
from ..stages import stage
from . import bookkeeping, buffers, eager, failures, head_starts, launches, programs, recovery
from .failures import Failure
from .programs import Family, Program
from .recovery import Remainder

# Where the user's program was when it last cut a new tape.
cut_at = Location("<unknown>", 0)

_current: Segment | None = None  # It stays here until it has run, whatever interrupts it.
_generation = 0


def drain() -> None:
    while _run_next():
        pass


def _run_next() -> bool:
    global _current, _generation
    _current = segment = _current or bindings.next_segment()
    if segment is None:
        return False
    buffers.drop(segment.garbage)
    if len(segment.words):
        try:
            _run(segment)
        except Exception as error:
            recovery.abandon(segment, error)  # Or it would stand in the way of all later ones.
    _current = None
    buffers.drop(segment.dead_inputs)
    if segment.generation > _generation:
        _generation = segment.generation
        for plan_id, plan in list(plans.items()):
            if plan.generation < _generation:
                del plans[plan_id]
    return True


def look_up(tensor: torch.Tensor, for_host: bool = False) -> tuple[Place, Any]:
    """A non-empty tensor's place, and its storage's finished value or its failure.

    The value is None if nothing has written it.
    """
    place = bindings.locate(tensor, seals=True)
    # Later segments must wait, since another thread's may donate the buffer.
    while place.buffer != NO_BUFFER and place.buffer not in buffers.table and _run_next():
        pass
    if place.buffer == NO_BUFFER:
        return place, None
    if for_host and backend.platform() != "cpu":
        buffers.start_download(buffers.table[place.buffer])
    launches.finish(up_to_buffer=place.buffer)
    value = buffers.typed(place.buffer, place.held) if place.held else buffers.table[place.buffer]
    return place, recovery.failure_of(value) or value


def settle(tensor: torch.Tensor) -> tuple[Place, Any]:
    """As `look_up`, but a failure is raised."""
    place, value = look_up(tensor)
    if isinstance(value, Failure):
        raise value.exception()
    return place, value


def _graph(segment: Segment) -> Graph:
    with stage("lookup"):
        return Builder(segment.words).graph(segment.live).pruned()


def _run(segment: Segment) -> None:
    outputs = list(range(segment.first_output, segment.first_output + len(segment.live)))
    launches.await_checks(segment.inputs)
    if buffers.irregular and not buffers.irregular.isdisjoint(segment.inputs):
        whole = Builder(segment.words).graph(segment.live)
        for node in whole.nodes:
            if isinstance(node, Input) and node.layout:
                buffers.typed(segment.inputs[node.index], node.layout)
        if recovery.spoilt_inputs(whole, segment):
            head_starts.claim(None, segment)
            return _salvage(Remainder(whole.pruned(), outputs), segment, None)
    family = programs.family_of(segment)
    family.sightings += 1
    try:
        program = family.find(segment)
        head_start = head_starts.claim(program, segment)
        if program:
            totals.cache_hits += 1
        else:
            program = _new_program(family, segment, outputs)
        if program:
            places = program.places(segment.live)
            assert places is not None
            launches.launch(program, segment, dict(zip(outputs, places, strict=True)), head_start)
            head_starts.note(program, segment)
    except Exception as error:
        _salvage(Remainder(_graph(segment), outputs), segment, error)
    return None


def _new_program(family: Family, segment: Segment, outputs: list[int]) -> Program | None:
    """None if the segment needed none, and has run."""
    graph = functools.cache(lambda: _graph(segment))
    is_early = family.sightings < config.compile_after
    if is_early and graph().nodes and _run_eagerly(graph(), segment, outputs):
        return None
    if bookkeeping.run(graph, segment, cut_at) or not graph().nodes:
        return None
    moving = family.moving_sites(segment)
    program = programs.build(graph(), segment.live, segment, cut_at, moving, config.donate)
    family.add(program)
    return program


def _run_eagerly(graph: Graph, segment: Segment, outputs: list[int]) -> bool:
    if partitioning.has_mesh or (device := eager.torch_device()) is None:
        return False
    launches.finish()
    try:
        with stage("eager"):
            results = eager.run(graph, segment, device)
    except Exception:
        return False  # The compiled program either copes, or reports the error as usual.
    for buffer, result in zip(outputs, results, strict=True):
        buffers.put(buffer, result, is_shared=True)
    totals.eager_runs += 1
    return True


def _salvage(rest: Remainder, segment: Segment, error: Exception | None) -> None:
    """Leaves out what fails, and what depends on it, until the rest runs."""
    launches.finish()
    while True:
        blamed = recovery.spoilt_inputs(rest.graph, segment)
        if blamed and error is not None:  # The launch that failed has taken its donated inputs.
            blamed = dict.fromkeys(blamed, lost := failures.while_running(error))
            rest.reports.append((lost, True))
        elif error is not None:
            blamed = recovery.blame(rest.graph, error)
        rest, error = rest.without(blamed) if blamed else rest, None
        if not rest.graph.outputs and not rest.graph.effects:
            break
        try:
            slots = list(range(len(rest.buffers)))
            program = programs.build(rest.graph, slots, segment, cut_at)
            launches.launch(program, segment, dict(zip(rest.buffers, slots, strict=True)))
            break
        except Exception as again:
            error = again
    rest.commit(segment)
