"""Reads a tape's words into IR nodes. See Note [The tape's format] in the core's protocol.h."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..support.pacing import with_pauses
from ..support.protocol import Entry, Operand
from .layout import Layout
from .nodes import (
    Call,
    CopyFrom,
    Graph,
    Input,
    Node,
    RandomState,
    Resize,
    Result,
    Scalar,
    Uninitialized,
    View,
    Window,
)
from .plan import KeptPlans, Plan, ScalarOperand, TensorOperand, plans


def _operand(word: int) -> tuple[int | None, bool]:
    """The slot of a tensor's storage, unless it is empty, and whether its offset wraps."""
    slot, wraps = divmod(word, 2)
    return (None, False) if word == Operand.NO_SLOT else (slot, bool(wraps))


class Decoder:
    """The whole of a tape as nodes, from which graphs for chosen slots are taken."""

    def __init__(self, words: np.ndarray, kept: KeptPlans | None = None) -> None:
        self.nodes: list[Node] = []
        self.effects: list[int] = []
        self.draws = 0
        self.sites = 0
        self._slots: list[int] = []
        self._earlier: dict[int, int] = {}  # The value that a write replaced.
        self._inputs = self._calls = 0
        self._scalars = {"integers": 0, "floats": 0}
        reader = iter(words.tolist())
        for entry in with_pauses(reader):
            if entry >= 0:
                self._add_call((kept or plans)[entry], reader)
            elif entry == Entry.INPUT:
                self._slots.append(self._add(Input(Layout.read(reader), (), self._inputs)))
                self._inputs += 1
            elif entry == Entry.UNINITIALIZED:
                self._slots.append(self._add(Uninitialized(Layout.read(reader), ())))
            else:
                assert entry == Entry.RESIZE
                source = self._slots[next(reader)]
                self._slots.append(self._add(Resize(Layout.read(reader), (source,))))

    def graph(self, slots: Sequence[int]) -> Graph:
        """With the whole storages in these slots as outputs."""
        return Graph(self.nodes, [self._history(self._slots[slot]) for slot in slots], self.effects)

    def graph_of_views(self, reads: Sequence[int], layouts: Sequence[Layout]) -> Graph:
        """With the results of a snapshot as outputs."""
        outputs: list[tuple[int, ...]] = []
        for site, (read, layout) in enumerate(zip(reads, layouts, strict=True), self.sites):
            slot, wraps = _operand(read)
            base = None if slot is None else self._slots[slot]
            outputs.append((self._view(base, Window(layout, site, wraps)),))
        return Graph(self.nodes, outputs, self.effects)

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _history(self, value: int) -> tuple[int, ...]:
        history = [value]
        while history[-1] in self._earlier:
            history.append(self._earlier[history[-1]])
        return tuple(reversed(history))

    def _view(self, base: int | None, window: Window) -> int:
        if base is None or isinstance(self.nodes[base], Uninitialized):
            return self._add(Uninitialized(window.layout.dense(), ()))
        held = self.nodes[base].layout
        if held is not None and window.layout.same_elements(held):
            return base
        return self._add(View(window.layout.dense(), (base,), window))

    def _add_call(self, plan: Plan, reader: Iterator[int]) -> None:
        reads = [_operand(word) for word in islice(reader, plan.tensors)]
        slots: list[Any] = [slot for slot, _ in reads]
        # A later step of a foreach op sees what an earlier one wrote to the same storage.
        current = {slot: self._slots[slot] for slot in slots if slot is not None}
        written, new = [], []

        def window(tensor: TensorOperand) -> Window:
            _, wraps = reads[tensor.index]
            return Window(tensor.layout, self.sites + tensor.index, wraps)

        for step in plan.steps:
            operands = []
            for position, operand in enumerate(step.operands):
                if isinstance(operand, ScalarOperand):
                    operands.append(self._scalar(operand, plan))
                else:
                    unread = position in step.kernel.unread
                    base = None if unread else current.get(slots[operand.index])
                    operands.append(self._view(base, window(operand)))
            if step.kernel.draws:
                seed = self._scalars["integers"] + plan.integers
                operands.append(self._add(RandomState(None, (), seed, self.draws)))
                self.draws += step.kernel.draws
            call = self._add(Call(None, tuple(operands), step.kernel, plan.location, self._calls))
            if not step.targets:
                self.effects.append(call)
            for index, target in enumerate(step.targets):
                layout = step.kernel.results[index]
                if target is None or layout is None or layout.numel == 0:
                    continue
                value = self._add(Result(layout, (call,), index))
                if target == "new":
                    new.append(value)
                elif isinstance(target, TensorOperand):
                    slot = slots[target.index]
                    current[slot] = self._write(current[slot], window(target), value, next(reader))
                    written.append(current[slot])
        self._slots += written + new
        self._calls += 1
        self.sites += plan.sites
        self._scalars["integers"] += plan.integers + (2 if plan.draws else 0)
        self._scalars["floats"] += plan.floats

    def _scalar(self, operand: ScalarOperand, plan: Plan) -> int:
        if operand.movable is not None:
            site = self.sites + plan.tensors + operand.movable
            return self._add(Scalar(None, (), "offsets", site))
        layout = Layout(operand.dtype, (), ()) if operand.dtype else None
        index = self._scalars[operand.source] + operand.index
        return self._add(Scalar(layout, (), operand.source, index))

    def _write(self, base: int, window: Window, value: int, retypes: int) -> int:
        held, view = self.nodes[base].layout, window.layout
        assert held is not None
        if retypes:
            return self._add(CopyFrom(view.dense(), (value,), window))
        whole = view.span == view.numel == held.numel and view.dtype == held.dtype
        whole = whole and view.dense().strides == view.strides
        result = self._add(CopyFrom(held, (value,) if whole else (value, base), window))
        self._earlier[result] = base
        return result
