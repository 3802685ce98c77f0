"""A graph as a JAX function of padded buffers, which takes the true sizes among its integers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...ir.layout import NUMPY_DTYPES, Layout
from ...ir.nodes import Call, Graph, Input, Kernel, Target
from ...ir.outline import resized
from ...ir.tape import Tape
from ...lowerings.lazy import jax, jnp, lax
from ...support.hashing import digest
from ...support.pacing import with_pauses
from ...support.settings import config
from ..function import GraphFunction, donations_of
from ..keys import graph_key
from ..tracing import struct_of
from .arrays import Bucket, Padded, capacity, is_symbolic, poison
from .relations import Relations

# A buffer's padded dimensions are multiples of this. So a cache that has grown by one has the shape
# in which the same program takes it again.
ALIGNMENT = 8


class PaddedFunction(GraphFunction):
    """For all graphs that `relations` matches, with each symbol in its range.

    Attributes:
        graph: the one that it was made from.
        input_shapes: as the executable takes them.
    """

    def __init__(
        self,
        graph: Graph,
        tape: Tape,
        target: Target,
        moving_sites: Collection[int],
        relations: Relations,
        ranges: Sequence[range],
    ) -> None:
        self._made_from = graph, tape, target, set(moving_sites), relations, ranges
        self.relations, self._poisons = relations, config.verify
        self.ranges = relations.narrowed(ranges)
        lows, highs = (relations.variables_at([x[end] for x in self.ranges]) for end in (0, -1))
        self._largest = {f"size{i}": size for i, size in enumerate(highs)}
        shifts = list(relations.variables.values())
        least = [f"size{i} >= {max(low, 1 if shifts[i] else 2)}" for i, low in enumerate(lows)]
        most = [f"{name} <= {size}" for name, size in self._largest.items()]
        self._bounds = least + most
        variables = jax.export.symbolic_shape(",".join(self._largest), constraints=self._bounds)
        sizes = list(map(operator.add, variables, shifts))
        symbols, quotients = sizes[: len(ranges)], sizes[len(ranges) :]
        self._dimensions = relations.values(symbols, quotients)
        general = resized(graph, relations.numbers_at(symbols, quotients))
        donations = donations_of(general, tape) if config.donate else None
        super().__init__(graph, tape, target, moving_sites, donations)
        pairs = zip(self.graph.nodes, general.nodes, strict=True)
        nodes = [replace(x, index=own.index) if hasattr(own, "index") else x for own, x in pairs]  # type: ignore[call-arg]
        self._general = replace(self.graph, nodes=nodes)
        inputs = {node.index: node.layout for node in nodes if isinstance(node, Input)}
        self._inputs: list[Any] = [inputs[position] for position in range(len(self.inputs))]
        shapes = (self._general.layout(history[-1]).shape for history in self.graph.outputs)
        series = {str(x): i for i, x in enumerate(self._dimensions)}
        self._padded_outputs = [
            (place, [(series[str(n)], 0) if is_symbolic(n) else (None, int(n)) for n in shape])
            for place, shape in enumerate(shapes)
            if any(map(is_symbolic, shape))
        ]
        self.input_shapes = [self._held_shape(layout) for layout in self._inputs]

    def __reduce__(self) -> tuple[Any, ...]:
        """Symbolic sizes belong to the process that has made them."""
        return PaddedFunction, self._made_from

    def input_structs(self) -> list[jax.ShapeDtypeStruct]:
        dtypes = (NUMPY_DTYPES[layout.dtype] for layout in self._inputs)
        return list(map(jax.ShapeDtypeStruct, self.input_shapes, dtypes))

    def scalars(self, tape: Tape, sizes: Sequence[int] = ()) -> tuple[Any, Any]:
        integers, floats = super().scalars(tape)
        own = np.array(self.relations.variables_at(sizes or [x[-1] for x in self.ranges]), np.int64)
        return own if integers is None else np.concatenate([integers, own]), floats

    def scalar_structs(self, symbols: int = 0) -> list[jax.ShapeDtypeStruct | None]:
        return super().scalar_structs(len(self._largest))

    def key(self) -> str | None:
        graph = graph_key(self._general, self._offsets, self.target)
        return graph and digest(
            graph=graph,
            donated=self.donated,
            early=self.early,
            bounds=self._bounds,
            poisons=self._poisons,
        )

    def padded_shapes(self, sizes: Sequence[int]) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The place and the true shape of each output that is padded."""
        values = self.relations.values(sizes)
        for place, shape in self._padded_outputs:
            yield place, tuple([n if series is None else values[series] for series, n in shape])

    def with_sizes(self, message: str, sizes: Sequence[int]) -> str:
        """A check's message, with the true sizes in the place of the symbols."""
        pairs = zip(self._dimensions, self.relations.values(sizes), strict=True)
        for dimension, size in sorted(pairs, key=lambda pair: -len(str(pair[0]))):
            message = message.replace(str(dimension), str(size))
        return message

    def obstacles(self) -> list[int]:
        """The calls that take no padding."""

        @functools.cache
        def takes_padding(kernel: Kernel, *operands: Any) -> bool:
            try:
                general = jax.make_jaxpr(lambda *x: kernel.emit(x, self.target)[0])(*operands)
                jax.eval_shape(
                    functools.partial(self._try, general), np.zeros(len(self._largest), int)
                )
            except Exception:
                return False
            return True

        nodes = self._general.nodes
        pairs = zip(self.graph.nodes, nodes, strict=True)
        return [
            index
            for index, (own, node) in enumerate(with_pauses(pairs))
            if isinstance(node, Call) and node != own
            if not takes_padding(node.kernel, *(struct_of(nodes[i]) for i in node.operands))
        ]

    def _try(self, general: Any, integers: Any) -> None:
        bucket, avals = self._bucket(integers), general.in_avals
        arrays = (jnp.zeros(bucket.capacities(x.shape), x.dtype) for x in avals)
        _interpret(general, bucket, list(map(Padded.plain, arrays, (x.shape for x in avals))))

    def _bucket(self, integers: Any) -> Bucket:
        first = len(integers) - len(self._largest)
        true = {name: integers[first + i] for i, name in enumerate(self._largest)}
        return Bucket(self._largest, true, self._poisons)

    def _held_shape(self, layout: Layout) -> tuple[int, ...]:
        return tuple(
            -(-capacity(n, self._largest) // ALIGNMENT) * ALIGNMENT if is_symbolic(n) else n
            for n in layout.shape
        )

    def _call(self, integers: Any, floats: Any, *buffers: jax.Array) -> tuple[jax.Array, ...]:
        scalars = [Padded.plain(x, x.shape) for x in (integers, floats) if x is not None]
        structs = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) if x is not None else x
            for x in (integers, floats)
        ]
        traced = functools.partial(self._trace, self._general)
        general = jax.make_jaxpr(traced)(*structs, *(layout.struct() for layout in self._inputs))
        bucket, arguments = self._bucket(integers), []
        for array, layout in zip(buffers, self._inputs, strict=True):
            x = Padded.plain(
                lax.slice(array, [0] * array.ndim, bucket.capacities(layout.shape)), layout.shape
            )
            arguments.append(
                bucket.masked(x, range(array.ndim), poison(array.dtype)) if self._poisons else x
            )
        *outputs, error_values = _interpret(general, bucket, scalars + arguments)
        results = []
        for x, history in zip(outputs, self._general.outputs, strict=True):
            array = bucket.plain(x).array
            for axis, size in enumerate(self._held_shape(self._general.layout(history[-1]))):
                array = bucket.extended(array, axis, 0, size - array.shape[axis])
            results.append(array)
        return (*results, error_values.array)


def _interpret(*args: Any) -> Any:
    from . import interpreter  # Its rules need JAX as they are imported.

    return interpreter.run(*args)
