"""A program's tape in the form by which the core knows it. See Note [Guards] there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..core.bindings import lists
from ..ir.nodes import Call
from ..ir.outline import Outline
from ..ir.plan import PlanWords, plans
from ..ir.tape import Tape
from ..ir.task import Task
from ..ir.verifier import InvalidGraph
from ..support.hashing import digest
from ..support.pacing import with_pauses
from ..support.protocol import KeyField, Stands
from ..support.settings import config
from .padding.relations import Relation, Relations

# Of the guards that a tape passes, the core takes the least. Buckets rank by their work.
_EXACT_RANK, _ANY_RANK, _FIRST_BUCKET_RANK = 0, 1, 2
_LARGEST_WORD = 2**63 - 1


def of_exact(tape: Tape, static_sites: np.ndarray | None) -> np.ndarray:
    """With no sites it passes all tapes with these words, for whichever program they need."""
    takes_any = static_sites is None
    sites = np.zeros(0, np.int64) if static_sites is None else static_sites
    rank, series, call_patterns = _ANY_RANK if takes_any else _EXACT_RANK, 0, 0
    parts = (
        tape.words,
        np.zeros(0, np.int64),
        tape.calls,
        np.sort(tape.live),
        sites,
        tape.offsets[sites],
    )
    words = lists(*(part.tolist() for part in parts))
    return np.array([rank, takes_any, *words, series, call_patterns], np.int64)


class Trusted(NamedTuple):
    """A bucket serves any tape that passes its guard, and has these plans at these calls."""

    calls: Sequence[int] = ()
    plans: Sequence[int] = ()


@dataclass(frozen=True)
class BucketShape:
    """What a bucket's graphs have in common."""

    structure: object
    relations: Relations
    ranges: Sequence[range]

    def compare(self, task: Task) -> Trusted | None:
        """None if a tape that has passed the guard has not the bucket's graph at its sizes."""
        sample = Sample(task)
        outline, captures = sample.outline(), np.flatnonzero(sample.captures).tolist()
        if outline.structure != self.structure:  # As where a slice happens to be the whole.
            return None
        if self.relations.match(outline.numbers) != task.tape.guard[1:]:
            if config.verify and not captures:
                raise InvalidGraph("A tape has matched a bucket whose graph has other numbers.")
            return None
        owners = outline.owners
        resized = (task.graph.nodes[owners[x]] for x in self.relations.places if x < len(owners))
        if all(node.kernel.is_aten for node in resized if isinstance(node, Call)):
            return Trusted(captures, task.tape.calls[captures].tolist())
        return Trusted(captures, [-1] * len(captures))  # A size reaches into one. No plan is -1.


class Sample:
    """A task whose outline also has the words of its tape, and of each call's key and answer.

    One fit then covers what the core sees and what the program is traced from.

    Attributes:
        captures: for each call, whether it is no ATen op. Its key names another function at each
            size, and its graph has numbers that the core does not see. So any arguments match, and
            Python compares the graphs, unless they are the very plans that it has compared before.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.tape = task, task.tape
        described = task.keep_plans().words
        self.plans: list[PlanWords] = [described[call] for call in task.tape.calls.tolist()]
        known = map(plans.get, task.tape.calls.tolist())
        self.captures = [bool(x and not x.steps[0].kernel.is_aten) for x in known]

    def outline(self) -> Outline:
        graph, parts = self.task.outline, list(self._parts())
        words = [word for part in parts for word in part]
        structure = digest(graph=repr(graph.structure), lengths=np.array(list(map(len, parts))))
        start = len(graph.numbers)
        return replace(
            graph,
            structure=structure,
            numbers=graph.numbers + words,
            is_size=graph.is_size + [False] * len(words),
            rules=graph.rules._replace(operands=range(start, start + len(parts[0]))),
        )

    def guard(
        self, relations: Relations, ranges: Sequence[range], static_sites: np.ndarray
    ) -> np.ndarray:
        series = np.full(len(relations.numbers), Stands.FOR_ITSELF)
        series[list(relations.places)] = list(relations.places.values())
        series[list(relations.wraps)] = Stands.FOR_ITS_SLOT
        parts = [np.array(part, np.int64) for part in self._parts()]
        ends = len(self.task.outline.numbers) + np.cumsum([0, *map(len, parts)])
        stands = np.split(series, ends)[1:-1]
        stands[0][_is_call(self.tape)] = Stands.FOR_ANY
        for key, is_capture in zip(stands[1::2], self.captures, strict=True):
            if is_capture:
                key[KeyField.COUNT :] = Stands.FOR_ANY
        literal = Stands.FOR_ITSELF, Stands.FOR_ITS_SLOT
        whole, *of_calls = (
            lists(np.where(np.isin(kinds, literal), words, 0).tolist(), kinds.tolist())
            for words, kinds in with_pauses(zip(parts, stands, strict=True))
        )
        calls: dict[tuple[int, ...], int] = {}
        order = [
            calls.setdefault((*key, *answer, len(plan.ranges), *lists(*plan.ranges)), len(calls))
            for key, answer, plan in zip(of_calls[::2], of_calls[1::2], self.plans, strict=True)
        ]
        offsets = self.tape.offsets[static_sites].tolist()
        work = sum(math.log2(sizes[-1]) for sizes in ranges)  # Their product may fit no word.
        words = [_FIRST_BUCKET_RANK + round(work * 1e9), False, *whole]
        words += lists(order, sorted(self.tape.live), static_sites.tolist(), offsets)
        words += [*_series(relations, ranges), len(calls), *(x for call in calls for x in call)]
        return np.array(words, np.int64)

    def _parts(self) -> Iterator[list[int]]:
        yield np.where(_is_call(self.tape), 0, self.tape.words).tolist()
        for plan, is_capture in zip(self.plans, self.captures, strict=True):
            seen = KeyField.COUNT if is_capture else len(plan.key)
            yield from (plan.key[:seen] + [0] * (len(plan.key) - seen), plan.answer)


def _is_call(tape: Tape) -> np.ndarray:
    return np.isin(tape.words, tape.calls)


def _series(relations: Relations, ranges: Sequence[range]) -> list[int]:
    """Each is monotonic in the symbols. None may be 0 or 1, which are structure."""
    bounds = (relations.values([sizes[end] for sizes in ranges]) for end in (0, -1))
    words = [len(relations.series)]
    for i, (relation, *ends) in enumerate(zip(relations.series, *bounds, strict=True)):
        factor, terms, addend, constant, divisor = relation or Relation(0, ())
        words += [*lists(terms), factor, -1 if addend is None else addend, constant, divisor]
        words.append(relations.variables.get(i, 0))
        words += [min(max(min(ends), 2), _LARGEST_WORD), min(max(ends), _LARGEST_WORD)]
    return words
