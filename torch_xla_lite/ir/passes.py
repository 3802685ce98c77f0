"""Passes from graph to graph. With `xl.config.verify`, each one's result is verified."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec

from ..support.pacing import with_pauses
from ..support.settings import config
from .nodes import Call, Graph, Node, Poisoned, Uninitialized
from .verifier import verify

Arguments = ParamSpec("Arguments")


def graph_pass(function: Callable[Arguments, Graph]) -> Callable[Arguments, Graph]:
    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Graph:
        graph = function(*args, **kwargs)
        if config.verify:
            verify(graph, after=function.__name__)
        return graph

    return run


def needed_nodes(graph: Graph) -> set[int]:
    needed = {*graph.effects, *(index for history in graph.outputs for index in history)}
    for index in reversed(range(len(graph.nodes))):
        if index in needed:
            needed.update(graph.nodes[index].operands)
    return needed


@graph_pass
def keep_checks(graph: Graph) -> Graph:
    """A bad index is an error even if its result is dropped. XLA then computes only the check."""
    checked = {i for i, x in enumerate(graph.nodes) if isinstance(x, Call) and x.kernel.has_checks}
    if not checked or not config.checks:
        return graph
    return replace(graph, effects=sorted([*graph.effects, *checked - needed_nodes(graph)]))


@graph_pass
def eliminate_dead_code(graph: Graph) -> Graph:
    """Drops the nodes that no output or effect needs, or has ever held."""
    needed = needed_nodes(graph)
    renumbered = {old: new for new, old in enumerate(sorted(needed))}
    nodes: list[Node] = []
    for node in with_pauses(map(graph.nodes.__getitem__, renumbered)):
        operands = tuple([renumbered[operand] for operand in node.operands])
        nodes.append(node if operands == node.operands else replace(node, operands=operands))
    outputs = [tuple(renumbered[i] for i in history) for history in graph.outputs]
    return Graph(nodes, outputs, [renumbered[index] for index in graph.effects])


def first_causes(graph: Graph, failed: Mapping[int, Any]) -> dict[int, int]:
    """For each node that depends on a failed one, the first of those."""
    causes: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        inherited = [causes[operand] for operand in node.operands if operand in causes]
        if inherited or index in failed:
            causes[index] = min(inherited, default=index)
    return causes


@graph_pass
def roll_back(graph: Graph, failed: Mapping[int, Any]) -> Graph:
    """Poisons the new tensors that depend on a failed node, each with that node's error.

    Updated ones go back to their value before it, as if the CPU had raised there.
    """
    nodes, outputs, causes = list(graph.nodes), [], first_causes(graph, failed)
    for history in graph.outputs:
        kept = [index for index in history if index not in causes]
        if (cause := causes.get(history[-1])) is not None:
            written = [index for index in kept if not isinstance(nodes[index], Uninitialized)]
            kept = [index for index in written if index < cause] or written[:1]
            if not kept:
                kept = [len(nodes)]
                nodes.append(Poisoned(graph.layout(history[-1]), (), failed[cause]))
        outputs.append(tuple(kept))
    effects = [index for index in graph.effects if index not in causes]
    return eliminate_dead_code(Graph(nodes, outputs, effects))
