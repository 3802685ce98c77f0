"""A graph as a JAX function: which buffers and scalars it takes, and which buffers it may reuse."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..ir.nodes import Call, CopyFrom, Graph, Input, RandomState, Scalar, Target, View
from ..ir.tape import Tape
from ..lowerings.context import PASSED
from ..lowerings.lazy import jax, jnp
from ..support.hashing import digest
from ..support.pacing import with_pauses
from . import backend, early_results, host_scalars, replays, subnormals
from .fusion import vocabulary
from .keys import graph_key
from .tracing import Environment, Trace

_FEW_NUMBERS = 4


class CheckInfo(NamedTuple):
    node: int
    error: type[Exception]
    message: str


class GraphFunction:
    """`(integers, floats, *buffers) -> (*outputs, error_values of the checks)`.

    Attributes:
        graph: with leaves numbered by their place among the function's arguments.
        inputs: for each buffer, which of the tape's inputs it is. The donated ones come first.
        outputs: for each output, its place among those of the graph that was given.
        dynamic_sites: the offsets that are run-time inputs, behind the tape's own integers.
        early: the outputs that it posts to the host.
    """

    def __init__(
        self,
        graph: Graph,
        tape: Tape,
        target: Target,
        moving_sites: Collection[int] = (),
        donations: Mapping[int, int] | None = None,
    ) -> None:
        self.target = target
        self.checks: list[CheckInfo] = []
        self._donations = pairs = donations or {}
        self.donated = len(pairs)
        # JAX gives a donated buffer to the first free output of its type, so the pairs line up.
        self.outputs = [*pairs, *(i for i in range(len(graph.outputs)) if i not in pairs)]
        read = [node.index for node in graph.nodes if isinstance(node, Input)]
        self.inputs = list(dict.fromkeys([*pairs.values(), *read]))
        self.graph = Graph([], [graph.outputs[i] for i in self.outputs], graph.effects)

        positions = {index: position for position, index in enumerate(self.inputs)}
        # The items of a `_foreach_` op share a scalar, which gets one place.
        picks: dict[str, dict[int, int]] = {"integers": {}, "floats": {}}

        def pick(source: str, index: int) -> int:
            return picks[source].setdefault(index, len(picks[source]))

        static, dynamic = set[int](), _lists_that_move(graph, moving_sites)
        for node in with_pauses(graph.nodes):
            if isinstance(node, Input):
                node = replace(node, index=positions[node.index])
            elif isinstance(node, Scalar) and node.source == "offsets":
                (dynamic if node.index in moving_sites else static).add(node.index)
            elif isinstance(node, Scalar):
                node = replace(node, index=pick(node.source, node.index))
            elif isinstance(node, RandomState):
                seed, _ = (pick("integers", node.index + word) for word in (0, 1))
                node = replace(node, index=seed, earlier_draws=0)
            elif isinstance(node, View | CopyFrom):
                site = node.window.site
                moves = site in moving_sites or _likely_moves(graph, node)
                (dynamic if moves else static).add(site)
            self.graph.nodes.append(node)
        self.integer_picks, self.float_picks = (np.array(list(x), np.intp) for x in picks.values())
        self.dynamic_sites = np.array(sorted(dynamic), np.intp)
        self.static_sites = np.array(sorted(static - dynamic), np.intp)
        self.static_offsets = tape.offsets[self.static_sites]
        self._offsets: list[Any] = tape.offsets.tolist()
        for position, site in enumerate(sorted(dynamic), len(self.integer_picks)):
            self._offsets[site] = ("integers", position)
        self.early = early_results.find(self.graph) if target.is_replayed else None

    def like(self, graph: Graph, tape: Tape) -> GraphFunction:
        """Of another graph, with the same run-time offsets and donations."""
        return GraphFunction(
            graph, tape, self.target, set(self.dynamic_sites.tolist()), self._donations
        )

    def scalars(self, tape: Tape) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The first two arguments. Each costs a transfer, so an empty one is None."""
        own, offsets = tape.integers[self.integer_picks], tape.offsets[self.dynamic_sites]
        integers = np.concatenate([own, offsets])
        floats = tape.floats[self.float_picks]
        return integers if len(integers) else None, floats if len(floats) else None

    def scalar_structs(self, symbols: int = 0) -> list[jax.ShapeDtypeStruct | None]:
        integers = len(self.integer_picks) + len(self.dynamic_sites) + symbols
        counts = (integers, np.int64), (len(self.float_picks), np.float64)
        return [jax.ShapeDtypeStruct((count,), dtype) if count else None for count, dtype in counts]

    def input_structs(self) -> list[jax.ShapeDtypeStruct]:
        layouts = {n.index: n.layout for n in self.graph.nodes if isinstance(n, Input) and n.layout}
        return [layouts[position].struct() for position in range(len(self.inputs))]

    def key(self) -> str | None:
        graph = graph_key(self.graph, self._offsets, self.target)
        return graph and digest(graph=graph, donated=self.donated, early=self.early)

    @functools.cached_property
    def known_key(self) -> str | None:
        return self.key()

    def wanted_options(self) -> dict[str, Any]:
        calls = (node for node in self.graph.nodes if isinstance(node, Call))
        is_deterministic = any(call.kernel.is_deterministic for call in calls)
        return backend.wanted_options(is_deterministic, self.target.is_replayed)

    def jitted(self, runs_here: bool = True, **options: Any) -> Any:
        def xla_lite(*arguments: Any) -> tuple[jax.Array, ...]:
            return (subnormals.kept_in(self._call) if runs_here else self._call)(*arguments)

        options.setdefault("donate_argnums", range(2, 2 + self.donated))
        return jax.jit(xla_lite, keep_unused=True, **options)

    def lower_for_replay(self, *arguments: Any) -> jax.stages.Lowered:
        return replays.lower(subnormals.kept_in(self._call), arguments, self.donated)

    def _call(self, integers: Any, floats: Any, *buffers: jax.Array) -> tuple[jax.Array, ...]:
        with vocabulary.padded_forms.tracking():
            results = self._trace(self.graph, integers, floats, *buffers)
            fresh = map(vocabulary.with_its_padding, results[self.donated :])
            return (*results[: self.donated], *fresh)

    def _trace(self, graph: Graph, integers: Any, floats: Any, *buffers: Any) -> tuple[Any, ...]:
        @functools.cache
        def pick(source: str, index: int) -> jax.Array:
            is_float = source == "floats"
            value = jax.lax.index_in_dim(floats if is_float else integers, index, keepdims=False)
            host_scalars.origins.note(value, host_scalars.Origin(is_float, index))
            return value

        def offset(site: int) -> Any:
            value = self._offsets[site]
            return value if isinstance(value, int) else pick(*value)

        def post(trace: Trace) -> jax.Array:
            assert self.early is not None
            values = [trace.value_of(graph.outputs[place][-1]) for place in self.early.outputs]
            errors = [check.error_value for _, check in trace.checks]
            return early_results.post(trace.values[-1], values, errors)

        posts = {self.early.seed: post} if self.early else None
        environment = Environment(
            input=lambda node: buffers[node.index],
            scalar=lambda node: pick(node.source, node.index),
            offset=offset,
            random_state=lambda node: (
                pick("integers", node.index),
                pick("integers", node.index + 1),
            ),
        )
        with host_scalars.origins.tracking():
            trace = Trace(graph, environment, self.target, predicated=True, interceptions=posts)
        self.checks = [CheckInfo(index, x.error, x.message) for index, x in trace.checks]
        # There is always this one output that nothing donates, which tells when the run has ended.
        error_values = [check.error_value for _, check in trace.checks] or [jnp.int64(PASSED)]
        return (*trace.outputs(), jnp.stack(error_values))


def _lists_that_move(graph: Graph, moving_sites: Collection[int]) -> set[int]:
    """A call's many movable numbers, such as a batch's lengths, would each cost a compile."""
    found = set[int]()
    for call in graph.nodes if moving_sites else ():
        operands = (graph.nodes[i] for i in call.operands)
        sites = [x.index for x in operands if isinstance(x, Scalar) and x.source == "offsets"]
        if len(sites) > _FEW_NUMBERS and any(site in moving_sites for site in sites):
            found.update(sites)
    return found


def _likely_moves(graph: Graph, node: View | CopyFrom) -> bool:
    """A part of a tensor that outlives the step, like `data[i:i+n]` or `cache[:, t]`.

    Parts of temporaries, like those of a fused projection, are static until they are seen to move.
    """
    if isinstance(node, CopyFrom) and not node.is_partial:
        return False
    base = graph.nodes[node.operands[-1]]
    view = node.window.layout
    assert base.layout is not None
    return isinstance(base, Input) and view.span * view.dtype.itemsize < base.layout.nbytes


def donations_of(graph: Graph, tape: Tape) -> dict[int, int]:
    """For outputs that can reuse a dead input's buffer, that input. An update reuses its own."""
    pairs = {}
    for output, history in enumerate(graph.outputs):
        first = graph.nodes[history[0]]
        if len(history) > 1 and isinstance(first, Input):
            pairs[output] = first.index
    dead, taken = set(tape.dead_inputs), set(pairs.values())
    free = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node, Input) and tape.inputs[node.index] in dead and node.index not in taken:
            free[str(node.layout)].append(node.index)
    for output, history in enumerate(graph.outputs):
        if output not in pairs and (same_type := free[str(graph.layout(history[-1]))]):
            pairs[output] = same_type.pop(0)
    return pairs
