"""A graph taken apart into its structure and its numbers, and put together with other numbers."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ..lowerings.registry import Rounding
from ..support.pacing import with_pauses
from .layout import Layout
from .nodes import Call, CopyFrom, Graph, Kernel, Node, Scalar, SizeRules, View


@dataclass(frozen=True)
class Outline:
    """Graphs of one structure differ only in their numbers.

    Attributes:
        numbers: integers of at least 2, and what else may tell two kernels apart.
        is_size: for each number, whether it is a dimension of a tensor.
        owners: for each number, its node.
    """

    structure: Hashable
    numbers: list[Any]
    is_size: list[bool]
    owners: list[int]
    rules: SizeRules


def is_number(value: Any) -> bool:
    """Sizes of 0 and 1 mean something of their own, so they are structure."""
    return type(value) is int and value >= 2


@functools.lru_cache(4096)
def _packing(layout: Layout) -> tuple[int | None, ...]:
    """For each stride that is a product of the sizes inside it, the outermost of those.

    Such a stride is no number of its own, which a fit might take for another with its value.
    """
    extents, extent = {}, 1
    for d in reversed(layout.order):
        if layout.shape[d] >= 2 and layout.strides[d] == extent:
            extent *= layout.shape[d]
            extents[extent] = d
    return tuple(map(extents.get, layout.strides))


def structure_of(layout: Layout | None) -> Hashable:
    if layout is None:
        return None
    small = tuple([min(n, 2) for n in layout.shape + layout.strides])
    return layout.dtype, small, _packing(layout), layout.conjugate, layout.negative


def numbers_of(layout: Layout | None) -> list[int]:
    if layout is None:
        return []
    pairs = zip(layout.strides, _packing(layout), strict=True)
    return [n for n in (*layout.shape, *(n for n, inner in pairs if inner is None)) if n >= 2]


def with_numbers(layout: Layout, numbers: Iterator[Any]) -> Layout:
    shape, packing = tuple([next(numbers) if n >= 2 else n for n in layout.shape]), _packing(layout)
    pairs = zip(layout.strides, packing, strict=True)
    strides = [next(numbers) if n >= 2 and inner is None else n for n, inner in pairs]
    for d in sorted(range(len(shape)), key=layout.strides.__getitem__):
        if (inner := packing[d]) is not None:
            strides[d] = strides[inner] * shape[inner]
    return replace(layout, shape=shape, strides=tuple(strides))


def outline_of(graph: Graph) -> Outline:
    structures: list[Any] = [tuple(graph.outputs), tuple(graph.effects)]
    numbers: list[Any] = []
    is_size: list[bool] = []
    owners: list[int] = []
    roundings: set[Rounding] = set()
    sums: list[tuple[int, ...]] = []
    for index, node in with_pauses(enumerate(graph.nodes)):
        detail: Hashable = getattr(node, "index", None)
        for layout in _layouts(node):
            structures.append(structure_of(layout))
            numbers += numbers_of(layout)
            is_size += [True] * sum(n >= 2 for n in layout.shape)
            is_size += [False] * (len(numbers) - len(is_size))
        if isinstance(node, Call):
            detail, own = node.kernel.outline
            roundings |= node.kernel.size_rules.roundings
            sums += node.kernel.size_rules.sums_from(len(numbers))
            numbers += own
            is_size += [False] * len(own)
        elif isinstance(node, View | CopyFrom):
            detail = node.window.site
            numbers.append(node.window.wraps)  # It may come and go with the sizes, by chance.
            is_size.append(False)
            if isinstance(node, View):
                roundings.update(_steps(node.window.layout, graph.layout(node.operands[0])))
        elif isinstance(node, Scalar):
            detail = node.source, node.index
        structures.append((type(node), node.operands, detail))
        owners += [index] * (len(numbers) - len(owners))
    rules = SizeRules(frozenset(roundings), tuple(sums))
    return Outline(tuple(structures), numbers, is_size, owners, rules)


@functools.lru_cache(4096)
def _steps(view: Layout, held: Layout) -> list[Rounding]:
    """What the view would divide if it were a slice with a step, or windows, of a whole axis."""
    found = []
    for length, unit in zip(held.shape, held.strides, strict=True):
        width = max(
            [n for n, x in zip(view.shape, view.strides, strict=True) if x == unit], default=1
        )
        steps = (x // unit for x in view.strides if unit < x < unit * length and x % unit == 0)
        found += [Rounding(length, step - width, step) for step in steps]
    return found


def resized(graph: Graph, numbers: Sequence[Any]) -> Graph:
    """The graph with these in the place of its outline's numbers."""
    remaining, nodes = iter(numbers), []
    kernels: dict[Hashable, Kernel] = {}
    for node in with_pauses(graph.nodes):
        layouts = [with_numbers(layout, remaining) for layout in _layouts(node)]
        if isinstance(node, Call):
            usual = node.kernel.outline[1]
            if (own := list(islice(remaining, len(usual)))) != usual:
                if (key := (node.kernel, *own)) not in kernels:
                    kernels[key] = node.kernel.resized(iter(own))
                node = replace(node, kernel=kernels[key])
        elif isinstance(node, View | CopyFrom):
            window = replace(node.window, layout=layouts[1], wraps=next(remaining))
            node = replace(node, layout=layouts[0], window=window)
        elif layouts:
            node = replace(node, layout=layouts[0])
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _layouts(node: Node) -> list[Layout]:
    if node.layout is None:
        return []
    return [node.layout, node.window.layout] if isinstance(node, View | CopyFrom) else [node.layout]
