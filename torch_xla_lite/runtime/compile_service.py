"""Compiles what the cost model picks, while the first tier goes on running the tape."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from ..compiler import backend
from ..compiler.guards import BucketShape, Sample
from ..compiler.padding.buckets import SAMPLES_NEEDED, Buckets, Family
from ..compiler.programs import Program
from ..compiler.remote import CompilerProcess
from ..ir.plan import plans
from ..ir.tape import Tape
from ..ir.task import Task
from ..support.clock import process_age
from ..support.locations import user_location
from ..support.lru import Lru
from ..support.pacing import seconds_with_gil
from ..support.settings import config
from . import store
from .background import Background
from .cost_model import NEVER, Bet, CostModel, Machine, Report, Verdict
from .memory import Memory
from .program_table import Entry, ProgramTable
from .regions import Regions
from .store import Recipe

# Rounding differs between the runners, so in deterministic mode they change at a fixed hit count.
_DETERMINISTIC_HIT = 64
_CORES_TO_SPARE = 4
_SAMPLES_WANTED, _MOST_LOOKS = 5, 32


class _NoProgram(Exception):
    """Says why. It is no fault, so there is no warning."""


def fixed_hit() -> int | None:
    """The run at which every tape moves to XLA, where timing must not decide that."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return config.compile_after or (_DETERMINISTIC_HIT if is_deterministic else None)


def _size_of(tape: Tape) -> tuple[int, int]:
    """Its ops and their tensor operands, with those inside its captured graphs."""
    kernels = [plan.steps[0].kernel for plan in map(plans.get, tape.calls.tolist()) if plan]
    ops = len(tape.calls) + sum(kernel.calls - 1 for kernel in kernels)
    return ops, len(tape.offsets) + sum(kernel.size for kernel in kernels)


def _with_plans(tape: Tape) -> Task | None:
    """None for a tape that has more plans than the core keeps."""
    task = Task.of(tape)
    try:
        task.keep_plans()
    except LookupError:
        return None
    return task


class CompileService:
    def __init__(
        self,
        programs: ProgramTable,
        buckets: Buckets,
        regions: Regions,
        memory: Memory,
        background: Background,
        process: CompilerProcess,
    ) -> None:
        self._programs, self._buckets, self._regions = programs, buckets, regions
        self._memory, self._background, self._process = memory, background, process
        self._model: CostModel | None = None
        self._is_compiling = False
        self._may_start_early = True
        self._offsets: Lru[int, tuple[np.ndarray, set[int]]] = Lru(1024)  # And those that move.
        self._samples: Lru[int, list[Sample]] = Lru(8)
        self._families: Lru[object, Family] = Lru(64)

    @property
    def model(self) -> CostModel:
        if self._model is None:
            is_cpu = backend.platform() == "cpu"  # Where PyTorch's threads take every core.
            cores = len(os.sched_getaffinity(0)) - (torch.get_num_threads() if is_cpu else 0)
            replays = backend.can_replay() and config.replay
            machine = Machine(is_cpu, cores >= _CORES_TO_SPARE, replays)
            self._model = CostModel(machine, store.load_history())
        return self._model

    def forget(self) -> None:
        self._model = None
        self._samples.clear()
        self._families.clear()

    def shut_down(self) -> None:
        self._background.leave_behind()
        self._process.stop()
        if self._model:
            store.save_history(self._model.history_for_later())

    def expect_training(self) -> None:
        """In a backward pass. On a GPU the first one lasts seconds, as does the compiler's start,
        and a loop that trains soon earns a compile, unless an earlier process has made it."""
        if not self._may_start_early or not backend.has_first_tier() or fixed_hit():
            return
        self._may_start_early = False
        machine = self.model.machine
        if machine.replays and machine.has_spare_cores and self._memory.has_room_for_a_compiler():
            self._process.start()

    def consider(self, name: int, family: int, tape: Tape, runs: int, seconds: float) -> int:
        """For a tape with no exact program. Gives the count of runs at which to report again."""
        if fixed := fixed_hit():
            if runs + 1 < fixed:
                return fixed - 1
            if not backend.can_compile():
                backend.warn()
                return NEVER
            self._programs.add_guard(Entry(), tape)
            return 0
        moving = self._note_offsets(name, tape)
        report = self._report(name, tape, runs, seconds)
        report = report._replace(family=family if self._has_buckets() else 0)
        compiles, next_report = self._ask(report)
        if compiles:
            if (task := _with_plans(tape)) is None:
                return NEVER
            moving = moving | self._programs.moving_sites(task)
            self._start(report, task, functools.partial(self._build_exact, task, moving))
        return next_report

    def consider_sizes(self, name: int, tape: Tape, runs: int, seconds: float) -> int:
        """The same for the last of the runs at sizes that nothing serves."""
        if not self._has_buckets():
            return NEVER
        report = self._report(name, tape, runs, seconds)._replace(is_family=True)
        compiles, next_report = self._ask(report)
        if compiles:  # The core forgets the plans of old sizes, so samples are taken only now.
            if (task := _with_plans(tape)) is None:
                return NEVER
            taken = self._samples.get(name) or []
            self._samples[name] = taken = [*taken, Sample(task)]
            distinct = {sample.tape.words.tobytes(): sample for sample in taken}
            if len(distinct) >= _SAMPLES_WANTED or len(taken) >= _MOST_LOOKS:
                self._samples.drop(name)
                build = functools.partial(self._build_bucket, list(distinct.values()))
                self._start(report, task, build)
        return next_report

    def judge(self, name: int, in_program: Sequence[float], without: Sequence[float]) -> Verdict:
        """A program that has lost keeps its guard, or its tapes would earn another."""
        if (entry := self._programs.entry(name)) is None or entry.bet is None:
            return Verdict(False, NEVER)
        had_won = entry.bet.is_won
        verdict = self.model.judge(entry.bet, in_program, without)
        if verdict.is_won and not had_won and entry.recipe and entry.recipe.bucket:
            store.save(entry.recipe)
        return verdict

    def add_stored(self, recipe: Recipe) -> None:
        if recipe.bucket and not self._has_buckets():
            return
        self._may_start_early = False
        tape = recipe.tape
        if recipe.ends_at_cut_point:
            self._regions.cut_after(tape.path)
        entry = Entry(recipe, bet=Bet(user_location(), len(tape.calls)))
        self._programs.add_guard(entry, trial_runs=0 if fixed_hit() else self.model.trial_runs)

    def _has_buckets(self) -> bool:
        """A bucket rounds otherwise, and whether it runs depends on timing."""
        return config.buckets and not fixed_hit() and not self._programs.has_mesh

    @staticmethod
    def _report(name: int, tape: Tape, runs: int, seconds: float) -> Report:
        ops, operands = _size_of(tape)
        return Report(name, False, 0, ops, operands, runs, seconds, process_age(), user_location())

    def _ask(self, report: Report) -> tuple[bool, int]:
        answer = self.model.consider(report, not self._is_compiling)
        if not self._is_compiling and (answer.is_near or answer.compiles):
            if self._memory.has_room_for_a_compiler():
                self._process.start()
            else:
                answer = self.model.consider(report, is_compiler_free=False)
        return answer.compiles, answer.next_report

    def _note_offsets(self, name: int, tape: Tape) -> set[int]:
        """The sites whose offsets have been seen to move."""
        earlier, moving = self._offsets.get(name) or (tape.offsets, set())
        if len(earlier) == len(tape.offsets):
            moving.update(np.flatnonzero(earlier != tape.offsets).tolist())
        self._offsets[name] = tape.offsets.copy(), moving
        return moving

    def _start(self, report: Report, task: Task, build: Callable[[], Entry]) -> None:
        model, start = self.model, time.perf_counter()
        trial_runs, bet = model.runs_of_trial(report), model.begin(report)
        self._is_compiling = True

        def build_and_load() -> Entry:
            try:
                entry = build()
            except Exception:
                if backend.can_compile():
                    raise
                raise _NoProgram("JAX has not started as expected") from None
            assert entry.program is not None
            if failure := self._programs.failure_of(entry.program):
                raise RuntimeError(failure)
            self._memory.trim_pool()  # Of what an autotuner in this process has used.
            if reason := self._memory.shortfall(entry.program.executable.extra_bytes):
                raise _NoProgram(reason)
            entry.program.prepare()
            # The thread is this compile's own.
            bet.felt += seconds_with_gil() if model.machine.has_spare_cores else time.thread_time()
            return entry

        def finish(outcome: Entry | Exception) -> None:
            self._is_compiling = False
            failure = str(outcome).partition("\n")[0] if isinstance(outcome, Exception) else None
            model.end(bet, time.perf_counter() - start, failure)
            if isinstance(outcome, Entry):
                outcome.bet = bet
                self._programs.adopt(task, outcome, None, trial_runs)
            elif not isinstance(outcome, _NoProgram | MemoryError):
                message = (
                    f"xla_lite could not compile a program of {report.ops} ops, which stays on "
                    f"PyTorch's kernels: {failure}"
                )
                self._background.warn_once(message, task.cut_at)
            for family in self._families.values():
                self._regions.cut_at(*family.take_cuts())

        self._background.start(build_and_load, finish)

    def _build_exact(self, task: Task, moving_sites: set[int]) -> Entry:
        return Entry(program=self._programs.build(task, moving_sites, in_background=True))

    def _build_bucket(self, samples: list[Sample]) -> Entry:
        """For the last of the samples."""
        tape = samples[-1].tape
        for sample in samples:
            sample.task.tape = replace(sample.tape, live=tape.live)
            outline = sample.outline()
            family = self._families.get(outline.structure) or Family(sample.tape)
            self._families[outline.structure] = family
            family.note(outline, sample.tape)
        if len(family.samples) < SAMPLES_NEEDED:
            raise _NoProgram("its runs differ in more than their sizes")
        target = self._programs.target()
        bucket = self._buckets.add(family, sample.task, outline, target, in_background=True)
        if bucket is None:
            raise _NoProgram(family.why_not or "its runs differ in no size")
        function, executable = bucket
        recipe = Recipe(
            sample.guard(function.relations, bucket.served(), function.static_sites),
            sample.plans[0].structure,
            tape,
            frozenset(function.dynamic_sites.tolist()),
            executable.key,
            BucketShape(outline.structure, function.relations, function.ranges),
        )
        return Entry(recipe, Program(function, executable, tape.live, None))
