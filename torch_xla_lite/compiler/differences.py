"""Says what a user's program did otherwise in two graphs, and at which line."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.layout import DTYPE_NAMES, Layout
from ..ir.nodes import Call, CopyFrom, Input, Node, Result, Scalar, View
from ..support.locations import Location
from ..support.pacing import with_pauses
from .function import GraphFunction

_LOOK_AHEAD = 8  # Ops, for one that has only moved up.
_UNSEEN = "the same ops ran with another function inside them, or on tensors sharded otherwise"

Difference = tuple[str, Location | None]


class _Tensor(NamedTuple):
    """As an op reads or writes it.

    Attributes:
        whole: that of which it is a view, or else its own layout.
        offset: None if any will do.
        origin: the place and the name of the op that made it; with no name, that of an input.
    """

    layout: Layout
    whole: Layout
    offset: int | None
    origin: tuple[int, str] | None


class _Op(NamedTuple):
    name: str
    reads: tuple[_Tensor, ...]
    writes: tuple[_Tensor, ...]
    arguments: str
    numbers: tuple[int | None, ...]  # Fixed until they are seen to change, as a shift is.
    results: tuple[Layout, ...]
    settings: dict[str, Any]
    location: Location

    def is_repeated_by(self, other: "_Op") -> bool:
        return (self.name, self.location) == (other.name, other.location)


@dataclass(frozen=True)
class Summary:
    """What is kept of a program to explain later ones.

    Attributes:
        kept: the places of the ops whose results outlive it.
        overwritten: how many of its inputs' buffers it reuses.
    """

    ops: list[_Op]
    counts: Counter[str]
    inputs: list[Layout]
    kept: set[int]
    overwritten: int
    settings: dict[str, Any]

    def similarity(self, other: "Summary") -> tuple[float, int]:
        shared = (self.counts & other.counts).total() / max(len(self.ops), len(other.ops), 1)
        return shared, sum(a[:-1] == b[:-1] for a, b in zip(self.ops, other.ops, strict=False))


def summarize(function: GraphFunction) -> Summary:
    nodes = function.graph.nodes
    static = dict(
        zip(function.static_sites.tolist(), function.static_offsets.tolist(), strict=True)
    )
    calls = {index: node for index, node in enumerate(nodes) if isinstance(node, Call)}
    places = {index: place for place, index in enumerate(calls)}
    origins: dict[int, tuple[int, str] | None] = {}
    inputs: list[Layout] = []
    writes: dict[int, list[_Tensor]] = {}
    for index, node in enumerate(nodes):
        if isinstance(node, Call):
            origins[index] = places[index], node.kernel.name
        elif isinstance(node, Input) and node.layout:
            origins[index] = len(inputs), ""
            inputs.append(node.layout)
        else:
            origins[index] = origins[node.operands[0]] if node.operands else None
        if isinstance(node, CopyFrom) and isinstance(value := nodes[node.operands[0]], Result):
            assert node.layout is not None
            written = _Tensor(node.window.layout, node.layout, static.get(node.window.site), None)
            writes.setdefault(value.operands[0], []).append(written)

    def read(index: int) -> _Tensor:
        node, layout = nodes[index], function.graph.layout(index)
        if not isinstance(node, View):
            return _Tensor(layout, layout, 0, origins[index])
        whole = function.graph.layout(node.operands[0])
        return _Tensor(node.window.layout, whole, static.get(node.window.site), origins[index])

    ops = []
    for index, call in with_pauses(calls.items()):
        operands = [nodes[operand] for operand in call.operands]
        tensors = [x for i, x in enumerate(call.operands) if i not in call.kernel.unread]
        ops.append(
            _Op(
                call.kernel.name,
                tuple(read(x) for x in tensors if nodes[x].layout),
                tuple(writes.get(index, ())),
                call.kernel.format_arguments(["_"] * len(operands)),
                tuple(_numbers(operands, static)),
                tuple(filter(None, call.kernel.results)),
                _fields(getattr(call.kernel, "settings", None)),
                call.location,
            )
        )
    last = (origins[history[-1]] for history in function.graph.outputs)
    kept = {origin[0] for origin in last if origin and origin[1]}
    counts = Counter(op.name for op in ops)
    return Summary(ops, counts, inputs, kept, function.donated, _fields(function.target))


def _numbers(operands: list[Node], static: Mapping[int, int]) -> Iterator[int | None]:
    for operand in operands:
        if isinstance(operand, Scalar) and operand.source == "offsets":
            yield static.get(operand.index)


def _fields(record: Any) -> dict[str, Any]:
    return {x.name: getattr(record, x.name) for x in dataclasses.fields(record)} if record else {}


def first_difference(old: Summary, new: Summary) -> Difference:
    """What comes first in the program is a cause, and what follows from it is none."""
    for place, (before, now) in enumerate(zip(old.ops, new.ops, strict=False)):
        if before.name != now.name:
            return _other_ops(old, new, place)
        if change := next(_changes(before, now), None):
            return change, now.location
    if len(new.ops) != len(old.ops):
        return _other_ops(old, new, min(len(new.ops), len(old.ops)))
    for place in sorted(old.kept ^ new.kept):
        op = new.ops[place]
        fate = "is now kept for later" if place in new.kept else "is no longer kept for later"
        return f"the result of {op.name} {fate}", op.location
    return next(_changes_around(old, new), _UNSEEN), None


def _other_ops(old: Summary, new: Summary, place: int) -> Difference:
    """For programs that part at this place."""
    before, now = (side.ops[place] if place < len(side.ops) else None for side in (old, new))
    for op in filter(None, (now, before)):
        times = [sum(map(op.is_repeated_by, side.ops)) for side in (old, new)]
        if all(times) and times[0] != times[1]:
            return f"a loop ran {op.name} {times[1]} times instead of {times[0]}", op.location
    following = [op.name for op in old.ops[place + 1 : place + 1 + _LOOK_AHEAD]]
    is_fewer = before and old.counts[before.name] > new.counts[before.name]
    if before and (not now or (is_fewer and now.name in following)):
        return f"the op {before.name} no longer ran", before.location
    assert now is not None
    if before and old.counts == new.counts:
        return f"the op {now.name} now ran before {before.name}", now.location
    return f"the op {now.name} is new", now.location


def _changes(before: _Op, now: _Op) -> Iterator[str]:
    if len(before.reads) != len(now.reads):
        yield f"{now.name} was given {len(now.reads)} tensors instead of {len(before.reads)}"
    if len(before.writes) != len(now.writes):
        yield f"{now.name} {'now' if now.writes else 'no longer'} writes in place"
    # A list whose length keeps changing is joined by a copy of each item.
    copied = "the target of an assignment or of a list's items"
    written = copied if now.name == "aten.copy" else f"the tensor written by {now.name}"
    for old, new in zip(before.writes, now.writes, strict=False):
        yield from _tensor_changes(written, old, new)
    for place, (old, new) in enumerate(zip(before.reads, now.reads, strict=False)):
        subject = f"tensor {place + 1} given to" if now.reads[1:] else "the tensor given to"
        yield from _tensor_changes(f"{subject} {now.name}", old, new)
        if old.origin != new.origin:
            yield f"{subject} {now.name} is now {_origin(new, old)}"
    if before.arguments != now.arguments:
        yield f"the arguments of {now.name} went from ({before.arguments}) to ({now.arguments})"
    for layouts in zip(before.results, now.results, strict=False):
        yield from _layout_changes(f"the result of {now.name}", *layouts)
    if before.numbers != now.numbers:
        yield f"a number given to {now.name} changed, as it now may with no compile"
    yield from (f"{x} for {now.name}" for x in _setting_changes(before.settings, now.settings))


def _tensor_changes(subject: str, old: _Tensor, new: _Tensor) -> Iterator[str]:
    view = f", a view of one of shape {new.whole.shape}," * (old.whole == new.whole)
    yield from _layout_changes(subject + view, old.layout, new.layout)
    yield from _layout_changes(f"{subject} is a view of one that", old.whole, new.whole)
    if old.offset != new.offset:
        yield f"{subject} is a slice that moved, as it now may with no compile"


def _layout_changes(subject: str, old: Layout, new: Layout) -> Iterator[str]:
    if old.shape != new.shape:
        yield f"{subject} went from shape {old.shape} to {new.shape}"
    if old.dtype != new.dtype:
        yield f"{subject} went from {DTYPE_NAMES[old.dtype]} to {DTYPE_NAMES[new.dtype]}"
    if old.strides != new.strides:
        yield f"{subject} went from strides {old.strides} to {new.strides}"
    if old != new:
        yield f"{subject} changed between itself and its conjugate or negative"


def _origin(tensor: _Tensor, earlier: _Tensor) -> str:
    if tensor.origin is None:
        return "one that nothing has written"
    name = tensor.origin[1]
    if earlier.origin and earlier.origin[1] == name:
        return f"the result of another {name}" if name else "another of those that existed before"
    return f"the result of {name}" if name else "one that existed before"


def _setting_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name, value in new.items():
        if old.get(name, value) != value:
            yield f"the setting {name} went from {old[name]} to {value}"


def _changes_around(old: Summary, new: Summary) -> Iterator[str]:
    for layouts in zip(old.inputs, new.inputs, strict=False):
        yield from _layout_changes("a tensor", *layouts)
    yield from _setting_changes(old.settings, new.settings)
    if old.overwritten != new.overwritten:
        yield f"{new.overwritten} old tensors could be overwritten, instead of {old.overwritten}"
