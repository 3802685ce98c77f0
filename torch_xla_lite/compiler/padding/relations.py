"""Finds which numbers of a graph move together, from a few graphs of one structure.

A guess that is wrong costs only a compile, since it is checked against each graph that it serves.
"""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ir.nodes import SizeRules
from ...lowerings.registry import Rounding
from ...support.pacing import with_pauses

MOST_SYMBOLS = 8
_MOST_TERMS, _LARGE = 4, 1 << 20
# Sizes are taken to be multiples of a stride by design if the odds against a coincidence are these.
_CONVINCING_ODDS = 16

Series = tuple[int, ...]  # A number's value in each sample.


class Relation(NamedTuple):
    """`(factor * product(terms) + addend + constant) // divisor`.

    Terms and addend name earlier series. A divisor comes from an op's arguments, never from a fit.
    """

    factor: int
    terms: tuple[int, ...]
    addend: int | None = None
    constant: int = 0
    divisor: int = 1

    @property
    def is_remainder(self) -> bool:
        """A constant less a symbol, such as what pads a mask to the length of a static cache.

        It is the only kind that falls as a symbol grows. No size is one, and nothing builds on one.
        """
        return self.factor < 0


@dataclass(frozen=True)
class Relations:
    """All of a graph's numbers as functions of a few, its symbols.

    Attributes:
        series: how each is computed; None for a symbol.
        symbols: the place of each symbol among the numbers.
        places: for each number that changes, its series.
        unexplained: the numbers that change and follow from no size.
        sizes: the series that are a tensor's dimension.
        wraps: the numbers whose lowest bit says that a view wraps, if it does at some sizes only.
            The program takes it that it does, which is right for any.
    """

    numbers: Sequence[Any]
    series: Sequence[Relation | None]
    symbols: Sequence[int]
    places: dict[int, int]
    unexplained: Sequence[int]
    sizes: Sequence[int]
    wraps: Sequence[int]

    def values(self, symbols: Sequence[Any], quotients: Sequence[Any] = ()) -> list[Any]:
        """Of the series, from integers or JAX's symbolic dimensions.

        `quotients` stand for the series that round, if they are given.
        """
        given, rounded, values = iter(symbols), iter(quotients), list[Any]()
        for relation in self.series:
            if relation is None:
                values.append(next(given))
                continue
            value = relation.factor
            for term in relation.terms:
                value = value * values[term]
            addend = 0 if relation.addend is None else values[relation.addend]
            value = value + addend + relation.constant
            if relation.divisor > 1:
                value = next(rounded) if quotients else value // relation.divisor
            values.append(value)
        return values

    @functools.cached_property
    def variables(self) -> dict[int, int]:
        """The series whose values a program is told, each less a shift: symbols, then quotients.

        JAX can prove little about nested divisions, so there each is a variable of its own. Nor can
        it prove that `(m - 2) * (n - 2)` is positive, so a shift takes such constants away.
        """
        symbols = [i for i, relation in enumerate(self.series) if relation is None]
        quotients = [i for i, x in enumerate(self.series) if x and x.divisor > 1]

        def least_size(variable: int, value: int) -> int:
            given = ([value if i == variable else _LARGE for i in x] for x in (symbols, quotients))
            values = self.values(*given)
            return min(values[i] for i in self.sizes)

        def shift(variable: int) -> int:
            if least_size(variable, 0) >= 0:
                return 0
            smallest = functools.partial(least_size, variable)
            return max(bisect.bisect_left(range(_LARGE), 2, key=smallest) - 1, 0)

        return {i: shift(i) for i in symbols + quotients}

    def variables_at(self, symbols: Sequence[int]) -> list[int]:
        values = self.values(symbols)
        return [values[i] - shift for i, shift in self.variables.items()]

    def numbers_at(self, symbols: Sequence[Any], quotients: Sequence[Any] = ()) -> list[Any]:
        numbers, values = self._wrapping(self.numbers), self.values(symbols, quotients)
        for place, series in self.places.items():
            numbers[place] = values[series]
        return numbers

    def narrowed(self, ranges: Sequence[range]) -> list[range]:
        """Without the symbols' values at which a size would be under 2, as none of a graph is."""
        largest = [sizes[-1] for sizes in ranges]

        def is_possible(symbol: int, value: int) -> bool:
            values = self.values([*largest[:symbol], value, *largest[symbol + 1 :]])
            return all(values[i] >= 2 for i in self.sizes)

        starts = (
            bisect.bisect_left(sizes, True, key=functools.partial(is_possible, symbol))
            for symbol, sizes in enumerate(ranges)
        )
        return [sizes[start:] for sizes, start in zip(ranges, starts, strict=True)]

    def match(self, numbers: list[Any]) -> list[int] | None:
        """The symbols' values, if they give just these numbers."""
        symbols = [numbers[place] for place in self.symbols]
        return symbols if self.numbers_at(symbols) == self._wrapping(numbers) else None

    def _wrapping(self, numbers: Sequence[Any]) -> list[Any]:
        numbers = list(numbers)
        for place in self.wraps:
            numbers[place] |= True
        return numbers

    def reach(self, symbol: int, limit: int) -> int:
        """The largest constant below `limit` by which another number exceeds a symbol."""
        return max([0, *(x for x in self._constants(symbol, factor=1) if x < limit)])

    def within_remainders(self, symbol: int, value: int) -> int:
        """The value, or the largest below it at which no remainder is under 2."""
        return min([value, *(x - 2 for x in self._constants(symbol, factor=-1))])

    def _constants(self, symbol: int, factor: int) -> Iterator[int]:
        term = [i for i, relation in enumerate(self.series) if relation is None][symbol]
        lines = (x for x in self.series if x and x.divisor == 1)
        return (x.constant for x in lines if x[:3] == (factor, (term,), None))


def fit(samples: Sequence[Sequence[Any]], is_size: Sequence[bool], rules: SizeRules) -> Relations:
    """What the ops' own `rules` explain is not guessed. They are those of one of the samples."""
    changing: dict[Series, list[int]] = {}
    wraps, flags = list[int](), set[Series]()
    for place, series in enumerate(with_pauses(zip(*samples, strict=True))):
        if series.count(series[0]) == len(series):
            continue
        if type(series[0]) is bool:
            flags.add(series)
            wraps.append(place)
        elif place in rules.operands and series not in changing and _lowest_bits(series) in flags:
            wraps.append(place)
        else:
            changing.setdefault(series, []).append(place)
    sizes = [series for series, places in changing.items() if any(is_size[i] for i in places)]
    columns = ([tuple(x[place] for x in samples) for place in places] for places in rules.sums)
    found = _Fit(changing, sizes, ([x for x in parts if x in sizes] for parts in columns))
    found.add_quotients(rules.roundings)
    integral = [series for series in changing if all(type(x) is int for x in series)]
    for series in sorted(integral, key=lambda series: (series not in sizes, sum(series))):
        # The graph lacks the sizes of a call whose result the host has computed by itself.
        places_of = changing[series]
        is_left_out = bool(rules.operands) and places_of[0] in rules.operands
        found.add(series, is_size=is_left_out and places_of[-1] >= rules.operands.stop)
    known = found.known
    symbols = [changing[series][0] for series in found.symbols]
    places = {place: i for i, series in enumerate(known) for place in changing.get(series, ())}
    unexplained = [place for series in changing.keys() - known for place in changing[series]]
    of_sizes = [i for i, series in enumerate(known) if series in sizes]
    relations = list(known.values())
    return Relations(samples[-1], relations, symbols, places, unexplained, of_sizes, wraps)


def _lowest_bits(series: Series) -> Series | None:
    """If only those change."""
    return tuple(n & 1 for n in series) if len({n >> 1 for n in series}) == 1 else None


class _Fit:
    """Explains one series after another. `sizes` are in the order in which the graph has them."""

    def __init__(
        self, places: dict[Series, list[int]], sizes: list[Series], sums: Iterable[list[Series]]
    ) -> None:
        self._places, self._sizes = places, sizes
        self._parts = {
            size: Counter(parts)
            for parts in sums
            if len(set(parts)) > 1
            for size in sizes
            if len({n - sum(others) for n, *others in zip(size, *parts, strict=True)}) == 1
        }
        self.known: dict[Series, Relation | None] = {}

    @property
    def symbols(self) -> list[Series]:
        return [series for series, relation in self.known.items() if relation is None]

    def add(self, series: Series, is_size: bool = False) -> None:
        """As a function of the earlier ones, or else as a symbol."""
        if series not in self.known and not self._add_sum(series):
            relation = next(self._candidates(series), None)
            is_size = (is_size and min(series) >= 2) or series in self._sizes
            if relation or (is_size and len(self.symbols) < MOST_SYMBOLS):
                self.known[series] = relation

    def _add_sum(self, series: Series) -> bool:
        """A relation has one addend, so the partial sums become series too."""
        parts = self._parts.pop(series, Counter())
        for part in parts:
            self.add(part)
        if not parts or not parts.keys() <= self.known.keys():
            return False
        total, addend = (0,) * len(series), None
        for remaining, (part, count) in zip(
            reversed(range(len(parts))), parts.items(), strict=True
        ):
            total = tuple(n + count * x for n, x in zip(total, part, strict=True))
            constant = 0 if remaining else series[0] - total[0]
            relation = Relation(count, (list(self.known).index(part),), addend, constant)
            self.known.setdefault(total if remaining else series, relation)
            addend = list(self.known).index(total if remaining else series)
        return True

    def add_quotients(self, roundings: Collection[Rounding]) -> None:
        """The largest come first, so each layer's size is known before the next layer's."""
        for source in sorted(self._sizes, key=sum, reverse=True):
            for _, offset, stride in sorted(x for x in roundings if x.length in source):
                quotient = tuple((n + offset) // stride for n in source)
                if quotient not in self._sizes or quotient in self.known:
                    continue
                self._add_source(source)
                if any(_slope(quotient, symbol) for symbol in self.symbols):
                    self.add(quotient)
                elif source in self.known and quotient not in self.known:
                    term = list(self.known).index(source)
                    self.known[quotient] = Relation(1, (term,), None, offset, stride)

    def _add_source(self, source: Series) -> None:
        """After the smaller sizes that it is made of."""
        if source not in self.known and not any(self._candidates(source)):
            smaller = sorted((x for x in self._sizes if sum(x) < sum(source)), key=sum)
            parts = [x for x in smaller if self._is_made_of(source, x)][:1]
            products = (x.terms for x in _products(source, dict(enumerate(smaller))) if x.terms[1:])
            for part in parts or [smaller[i] for i in next(products, ())]:
                self.add(part)
        self.add(source)

    def _is_made_of(self, source: Series, part: Series) -> bool:
        """A few samples may all leave one remainder, so that a quotient looks like a part."""
        slope, comes_first = (
            _slope(source, part),
            self._sizes.index(part) < self._sizes.index(source),
        )
        odds = slope ** (len(source) - 1)
        return slope == 1 or odds >= _CONVINCING_ODDS or (slope > 1 and comes_first)

    def _candidates(self, series: Series) -> Iterator[Relation]:
        """The simplest first."""
        earlier = list(self.known)
        bases = {
            i: earlier[i]
            for i, x in enumerate(self.known.values())
            if x is None or not (x.is_remainder or x[1:] == (x.terms[:1], None, 0, 1))
        }

        def lines(term: int, addend: int | None = None, factor: int = 1) -> Iterator[Relation]:
            addends = (0,) * len(series) if addend is None else earlier[addend]
            rests = {
                n - factor * x - y for n, x, y in zip(series, earlier[term], addends, strict=True)
            }
            if len(rests) == 1:
                yield Relation(factor, (term,), addend, rests.pop())

        def remoteness(product: Relation) -> list[float]:
            """If one size is by chance twice another, the nearer in the graph is the likelier."""
            first = self._places[series][0]
            places = (self._places.get(earlier[term], ()) for term in product.terms)
            distances = (min((abs(x - first) for x in own), default=math.inf) for own in places)
            return sorted(distances, reverse=True)

        yield from sorted(_products(series, bases), key=remoteness)
        for term in bases:
            yield from lines(term)
        for term, addend in itertools.combinations(bases, 2):
            yield from lines(term, addend)
        for term, base in bases.items():
            yield from lines(term, factor=slope) if (slope := _slope(series, base)) else ()
        for term, relation in enumerate(self.known.values()):
            if relation is None and series not in self._sizes:
                yield from lines(term, factor=-1)


def _slope(series: Series, base: Series) -> int:
    """The whole number above 0 by which one grows as the other grows by 1, or else 0."""
    least, most = base.index(min(base)), base.index(max(base))
    slope = (series[most] - series[least]) // (base[most] - base[least])
    rests = {n - slope * x for n, x in zip(series, base, strict=True)}
    return slope if slope > 0 and len(rests) == 1 else 0


def _products(
    series: Series, bases: dict[int, Series], terms: tuple[int, ...] = ()
) -> Iterator[Relation]:
    """The ways in which it is a constant times some of the bases."""
    if series.count(series[0]) == len(series):
        yield Relation(series[0], terms)
    elif len(terms) < _MOST_TERMS:
        for term, base in bases.items():
            pairs = list(zip(series, base, strict=True))
            if term >= max(terms, default=0) and all(x and n % x == 0 for n, x in pairs):
                yield from _products(tuple(n // x for n, x in pairs), bases, (*terms, term))
