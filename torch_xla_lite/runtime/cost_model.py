"""Decides what is worth compiling, and which runner keeps it, from measurements alone.

A job is taken to go on for about as long as it has lasted. A tape is compiled once its program
would save more over that time than the compile takes from the job. The saving is a guess until a
trial has timed whole iterations, and each compile that has not paid makes later guesses count less.
What a compile takes from the job is a guess until one has been measured.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ..support.counters import Decision
from ..support.locations import Location
from ..support.loops import Attempt, Loop
from ..support.lru import Lru

NEVER = 1 << 62

# What a program saves: this much of each op's dispatch, and a share of the kernels' time.
_OP_SECONDS_ON_A_CPU, _OP_SECONDS_ON_A_GPU = 4e-6, 15e-6
_SHARE_ON_A_CPU, _SHARE_ON_A_GPU = 0.15, 0.3
_LEFT_BY_PADDING = 0.3  # Of that share.
_OPS_FOR_HALF_THE_SHARE = 16  # A few leave little to fuse, and their wait is for earlier kernels.
_REPLAY_SECONDS, _PORTABLE_SECONDS = 0.00002, 0.0003


class _Work(NamedTuple):
    """In seconds: the first time, each time, and for each tensor operand."""

    start: float
    fixed: float
    per_operand: float

    def each_time(self, report: "Report") -> float:
        return self.fixed + self.per_operand * report.operands


_IN_THE_JOB = _Work(0.6, 0.05, 0.00006)  # Importing JAX, preparing and loading.
_IN_THE_COMPILER = _Work(3.0, 0.3, 0.002)  # The job feels this only if it has no cores to spare.
_NEAR = 16  # The compiler's process takes seconds to start, so it does so this much too early.
_LONGEST_HORIZON = 3  # Times a loop's age, however long the job took to reach it.
_SECONDS_BETWEEN_OFFERS = 0.5  # Of a tape that waits for the compiler.
_SECONDS_OF_A_TRIAL, _MOST_RUNS_OF_A_SAMPLE = 0.8, 64  # On each runner.
_RUNS_BEFORE_ANOTHER_TRY = 8  # Of a script that has ended before its compile, again and again.


class Machine(NamedTuple):
    is_cpu: bool
    has_spare_cores: bool
    replays: bool


class Report(NamedTuple):
    """The runs of a tape with no program, or those of a family of sizes with no bucket.

    Attributes:
        name: the same in any process.
        family: for a tape that is one of many sizes, their name. Else 0.
        seconds: what the runs have taken.
        now: the age of the process.
    """

    name: int
    is_family: bool
    family: int
    ops: int
    operands: int
    runs: int
    seconds: float
    now: float
    location: Location


class Answer(NamedTuple):
    """Attributes:
    next_report: at which count of runs.
    is_near: the compiler should get ready.
    """

    compiles: bool
    next_report: int
    is_near: bool = False


class Verdict(NamedTuple):
    is_won: bool
    runs_until_next_trial: int


@dataclass
class _Account:
    """Attributes:
    since: the report from which its savings count. Earlier runs are slow, or have been spent.
    saved: what a program would have saved in this process, and `earlier` in others. That is
        negative while runs that are too short for its compile wait for another try.
    urgency: while it waits for the compiler, its saving a second over its compile's length.
    losses: its compiles that have failed, or lost their first trial.
    """

    since: Report | None
    earlier: float = 0
    saved: float = 0
    urgency: float = 0
    losses: int = 0
    latest: Report | None = None


@dataclass
class Bet:
    """One program, which is expected to pay.

    Attributes:
        guessed, felt: the seconds of work in the job's own process, as foreseen and as measured.
        is_won: None until its first trial.
    """

    location: Location
    ops: int
    name: int | None = None  # None for one that an earlier process has compiled.
    compile_seconds: float = 0
    guessed: float = 0
    felt: float = 0
    is_won: bool | None = None
    trials: int = 0
    began: float = 0
    trial_seconds: float = math.inf  # Of the first.
    reason: str = "its program was still being compiled or tried"

    def as_attempt(self) -> Attempt:
        ready = self.began + (self.compile_seconds or math.inf)
        has_failed = self.is_won is False and not self.trials
        judged = ready if has_failed else ready + self.trial_seconds
        return Attempt(self.began, ready, judged, self.is_won)


@dataclass
class CostModel:
    """Attributes:
    history: by name, what programs would have saved in earlier processes.
    trial_runs: the fewest on each runner. A program's first three or four are slow.
    """

    machine: Machine
    history: dict[int, float] = field(default_factory=dict)
    trial_runs: ClassVar[int] = 12
    decisions: deque[Decision] = field(default_factory=lambda: deque(maxlen=100))
    _accounts: Lru[int, _Account] = field(default_factory=lambda: Lru(4096))
    _bets: list[Bet] = field(default_factory=list)
    _for_later: dict[int, float] = field(default_factory=dict)

    def saving(self, report: Report, since: Report) -> float:
        """What a program would have saved between two reports."""
        runs, seconds = report.runs - since.runs, report.seconds - since.seconds
        share = _SHARE_ON_A_CPU if self.machine.is_cpu else _SHARE_ON_A_GPU
        share *= report.ops / (report.ops + _OPS_FOR_HALF_THE_SHARE)
        if report.is_family:
            share *= _LEFT_BY_PADDING
        launch = _REPLAY_SECONDS if self.machine.replays else _PORTABLE_SECONDS
        each_op = _OP_SECONDS_ON_A_CPU if self.machine.is_cpu else _OP_SECONDS_ON_A_GPU
        return min(share * seconds + runs * report.ops * each_op, seconds) - runs * launch

    def price(self, report: Report) -> float:
        """The seconds that a compile takes from the job."""
        price = self._guess(_IN_THE_JOB, report)
        if measured := [bet for bet in self._bets if bet.felt]:  # Hosts differ severalfold.
            price *= statistics.median(bet.felt / bet.guessed for bet in measured)
        if not self.machine.has_spare_cores:
            price += self._guess(_IN_THE_COMPILER, report)
        return price

    def runs_of_trial(self, report: Report) -> int:
        """On each runner. A layer comes many times a step, and where a GPU is behind for a part of
        the step, its own iteration says nothing of the host's time. So a sample spans steps."""
        if not (self.machine.replays and self.trial_runs):
            return self.trial_runs
        since = self._account(report.name).since or report
        pace = (report.runs - since.runs) / max(report.now - since.now, 1e-9)
        runs = math.ceil(pace * _SECONDS_OF_A_TRIAL / self.trial_runs)
        return self.trial_runs * min(max(runs, 1), _MOST_RUNS_OF_A_SAMPLE)

    def consider(self, report: Report, is_compiler_free: bool) -> Answer:
        account = self._account(report.name)
        account.latest = report
        since = account.since = account.since or report
        account.saved, account.urgency = max(self.saving(report, since), 0), 0
        self._for_later[report.name] = account.earlier + account.saved
        age = max(report.now - since.now, 1e-9)
        horizon = min(report.now / age, _LONGEST_HORIZON)
        expected = (max(account.earlier, 0) + account.saved * horizon) * self._trust(account)
        price = self.price(report)
        runs = report.runs - since.runs
        if expected < price or self._leaves_to_a_bucket(report):
            # The first runs say little, so it is weighed again whenever they have doubled.
            growth = min(price / expected - 1, 1) if 0 < expected < price else 1
            is_near = self.machine.has_spare_cores and price < _NEAR * expected
            return Answer(False, report.runs + max(math.ceil(runs * growth), 1), is_near)
        urgency = (account.saved / age if runs else math.inf) / _IN_THE_COMPILER.each_time(report)
        if not is_compiler_free:
            account.urgency = urgency
            return Answer(False, report.runs + max(int(runs / age * _SECONDS_BETWEEN_OFFERS), 1))
        if rival := self._more_urgent(urgency):
            account.urgency, rival.urgency = urgency, 0  # Once, as its loop may have ended.
            return Answer(False, report.runs + int(runs / age * 2 * _SECONDS_BETWEEN_OFFERS) + 2)
        return Answer(True, report.runs + 1 if report.is_family else NEVER)

    def begin(self, report: Report) -> Bet:
        """For a compile that starts."""
        account = self._account(report.name)
        if account.saved < account.earlier / 20:  # If this run cannot finish it, no other will.
            self._for_later[report.name] = -_RUNS_BEFORE_ANOTHER_TRY * account.earlier
        bet = Bet(report.location, report.ops, report.name, began=report.now)
        bet.guessed = self._guess(_IN_THE_JOB, report)
        reason = (
            f"{report.runs:,} runs took {report.seconds:.2f} s, and a compile would take "
            f"{self.price(report):.2f} s from the job"
        )
        self._bets.append(bet)
        self._record(bet, "compiled for changing sizes" if report.is_family else "compiled", reason)
        return bet

    def end(self, bet: Bet, seconds: float, failure: str | None = None) -> None:
        """For a compile that has ended."""
        assert bet.name is not None
        bet.compile_seconds = seconds
        account = self._account(bet.name)
        account.since, account.earlier, self._for_later[bet.name] = None, 0, 0
        if failure:
            bet.is_won = False
            account.losses += 1
            bet.reason = f"it could not be compiled: {failure}"
            self._record(bet, "left on the first tier", failure)

    def judge(self, bet: Bet, in_program: Sequence[float], without: Sequence[float]) -> Verdict:
        """From the seconds of whole iterations."""
        samples = self._samples(in_program), self._samples(without)
        ours, theirs = map(statistics.median, samples)
        noise = math.hypot(*map(_error_of_median, samples))
        # A replay costs less than the launches that it saves, so noise is not held against it.
        is_won = ours <= theirs + (2 * noise if self.machine.replays else 0)
        if bet.is_won is None and not is_won and bet.name is not None:
            self._account(bet.name).losses += 1
        if is_won != bet.is_won:
            reason = (
                f"an iteration takes {1e3 * ours:.2f} ms with it, and {1e3 * theirs:.2f} without"
            )
            self._record(bet, "kept in XLA" if is_won else "left on the first tier", reason)
            bet.reason = f"its program had a trial: {reason}"
        if not bet.trials:
            bet.trial_seconds = sum(in_program) + sum(without)
        bet.is_won, bet.trials = is_won, bet.trials + 1
        # A trial is held again when its cost has become a fraction of a percent.
        loss = abs(ours - theirs) / max(min(ours, theirs), 1e-9)
        wait = len(in_program) * max(400 * loss, 20) * 2**bet.trials
        return Verdict(is_won, int(min(wait, NEVER)))

    def wasted_seconds(self) -> float:
        """Of the compiles whose programs have not proved quicker."""
        return sum(bet.compile_seconds for bet in self._bets if not bet.is_won)

    def loops(self) -> Iterator[Loop]:
        """One size among many is left to its family, unless it has been compiled."""
        for account in self._accounts.values():
            if (report := account.latest) is None:
                continue
            bets = [bet for bet in self._bets if bet.name == report.name]
            if report.family and not bets:
                continue
            reason, runs_to_pay = self._outlook(report, account)
            yield Loop(
                *(report.location, report.ops, report.runs, report.seconds, report.now),
                changes_size=report.is_family,
                reason=bets[-1].reason if bets else reason,
                runs_to_pay=runs_to_pay,
                attempts=[bet.as_attempt() for bet in bets],
            )

    def history_for_later(self) -> dict[int, float]:
        return dict(self._for_later)

    def _account(self, name: int) -> _Account:
        if (account := self._accounts.get(name)) is None:
            account = self._accounts[name] = _Account(None, self.history.get(name, 0))
        return account

    def _guess(self, work: _Work, report: Report) -> float:
        return work.each_time(report) + (0 if self._bets else work.start)

    def _samples(self, times: Sequence[float]) -> list[float]:
        count = max(len(times) // max(self.trial_runs, 1), 1)
        return [statistics.fmean(times[i : i + count]) for i in range(0, len(times), count)]

    def _outlook(self, report: Report, account: _Account) -> tuple[str, int | None]:
        """Why it has no program. The price is saved once to begin a compile, and once to pay."""
        since = account.since
        if since is None or since.runs == report.runs:
            since = report._replace(runs=0, seconds=0)
        saving = self.saving(report, since) / max(report.runs - since.runs, 1)
        if saving <= 0:
            return "a run is so short that launching a program would cost more than it saves", None
        price = self.price(report)
        reason = f"a program would save about {1e3 * saving:.2g} ms a run, and cost {price:.1f} s"
        if account.urgency:
            reason += "; it was waiting for the compiler"
        return reason, math.ceil(2 * price / (saving * self._trust(account)))

    def _trust(self, account: _Account) -> float:
        """How much of a guessed saving to count on."""
        won = sum(bool(bet.is_won) for bet in self._bets)
        return min((2 + won) / (1 + len(self._bets)), 1) * 0.25**account.losses

    def _leaves_to_a_bucket(self, report: Report) -> bool:
        """One program for all sizes is tried before one for each."""
        return bool(report.family) and not self._account(report.family).losses

    def _more_urgent(self, urgency: float) -> _Account | None:
        best = max(self._accounts.values(), key=lambda account: account.urgency)
        return best if best.urgency > 2 * urgency else None

    def _record(self, bet: Bet, choice: str, reason: str) -> None:
        self.decisions.append(Decision(bet.location, bet.ops, choice, reason))


def _error_of_median(times: Sequence[float]) -> float:
    """Its standard error, from the median deviation."""
    middle = statistics.median(times)
    return 1.86 * statistics.median(abs(x - middle) for x in times) / math.sqrt(len(times))
