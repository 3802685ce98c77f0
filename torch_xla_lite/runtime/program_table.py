"""The programs in memory: by the guards through which the core finds them, and by their tapes."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from ..compiler import backend, executables, guards, jobs, partitioning, replays
from ..compiler.executables import Executables
from ..compiler.function import GraphFunction, donations_of
from ..compiler.padding.buckets import Buckets
from ..compiler.partitioning import Partitioning
from ..compiler.programs import Padding, Program, moving_sites_among
from ..core import bindings
from ..ir.nodes import Target
from ..ir.tape import Tape
from ..ir.task import Task
from ..support.counters import totals
from ..support.lru import Lru
from ..support.protocol import Total, Verdict
from ..support.settings import config
from . import store
from .background import Background
from .buffers import BufferTable
from .cost_model import Bet
from .memory import Memory
from .regions import Regions
from .store import Recipe

_PER_TAPE = 8
# A relation that a bucket's samples met by chance shows at another size, so the first are decoded.
_SIZES_DECODED = 2
_QUICKLY_LOADED, _RUNS_OF_A_START = 1000, 8  # Tensor operands, and tapes.
_names = itertools.count()


@dataclass(eq=False)
class Entry:
    """What one of the core's guards stands for.

    Attributes:
        recipe: None for a program that is not stored. With neither, XLA makes what a tape needs.
        program: without one, the first tape loads it.
        bet: what the cost model knows of it, if that has a say.
        kernels: what its replays need kept alive.
    """

    recipe: Recipe | None = None
    program: Program | None = None
    bet: Bet | None = None
    is_loading: bool = False
    sizes_decoded: int = 0
    is_linked: bool = False
    kernels: object = None
    scratch_bytes: int = 0
    name: int = field(default_factory=lambda: next(_names))


class ProgramTable:
    def __init__(
        self,
        buffers: BufferTable,
        memory: Memory,
        found: Executables,
        buckets: Buckets,
        regions: Regions,
        background: Background,
    ) -> None:
        self._buffers, self._memory, self._background = buffers, memory, background
        self._executables, self._buckets, self._regions = found, buckets, regions
        self._entries: Lru[int, Entry] = Lru(2 * executables.MAX_PROGRAMS, self._withdraw)
        self._withdrawn: deque[Entry] = deque(maxlen=32)  # A replay of theirs may still fail.
        self._failures: Lru[str | None, str] = Lru(executables.MAX_PROGRAMS)
        self._by_tape: Lru[Hashable, list[Program]] = Lru(executables.MAX_PROGRAMS)

    @property
    def has_mesh(self) -> bool:
        return self._buffers.may_be_sharded

    def target(self) -> Target:
        return backend.target(self.has_mesh)

    def forget_guards(self) -> None:
        """For when another program may have become the right one."""
        self._entries.clear()

    def add_guard(self, entry: Entry, tape: Tape | None = None, trial_runs: int = 0) -> None:
        """With no recipe, it is for this very tape."""
        if entry.program and entry.program.function.target != self.target():
            return  # A setting has changed during the compile.
        self._entries[entry.name] = entry
        if entry.recipe:
            words = entry.recipe.guard
        else:
            assert tape is not None
            words = guards.of_exact(
                tape, entry.program.function.static_sites if entry.program else None
            )
        bindings.add_guard(entry.name, trial_runs, words)

    def entry(self, name: int) -> Entry | None:
        return self._entries.get(name)

    def confirm(self, task: Task) -> Verdict:
        """For a tape that has passed a guard which the core does not trust yet."""
        if (entry := self._entries.get(task.tape.guard[0])) is None or entry.is_loading:
            return Verdict.NOT_NOW
        if entry.program is None and not self._may_wait_for_a_load(task):
            self._load_in_background(entry, task)
            return Verdict.NOT_NOW
        trusted = jobs.run_to_the_end(lambda: self._examine(entry, task))
        if trusted is None:
            self._entries.drop(entry.name)
            backend.warn()
            return Verdict.NOT_NOW
        if not entry.is_linked:
            start = time.thread_time()
            if not self._link(entry):
                return Verdict.NOT_NOW
            if entry.bet and entry.bet.guessed:
                entry.bet.felt += time.thread_time() - start
        is_bucket = len(task.tape.guard) > 1
        entry.sizes_decoded += 1
        if not is_bucket or (entry.sizes_decoded >= _SIZES_DECODED and not config.verify):
            bindings.trust_guard(entry.name, *trusted)
        return Verdict.CONFIRMED

    @staticmethod
    def _may_wait_for_a_load(task: Task) -> bool:
        """Only a quick one, or one that is part of the script's start."""
        is_quick = backend.has_started() and len(task.tape.offsets) <= _QUICKLY_LOADED
        is_early = bindings.counters()[Total.EAGER_RUNS] <= _RUNS_OF_A_START
        return is_quick or is_early

    def _load_in_background(self, entry: Entry, task: Task) -> None:
        def load() -> bool:
            if self._examine(entry, task) is None or entry.program is None:
                return False
            entry.program.prepare()
            return True

        def finish(outcome: bool | Exception) -> None:
            entry.is_loading = False
            if outcome is not True:
                self._entries.drop(entry.name)

        with contextlib.suppress(LookupError):  # The load will fail in the same way.
            task.keep_plans()
        entry.is_loading = True
        self._background.start(load, finish)

    def _examine(self, entry: Entry, task: Task) -> guards.Trusted | None:
        """None if the program is not this tape's, or is no longer on disk."""
        if not backend.can_compile():
            return None
        recipe = entry.recipe
        task = task.like(recipe.tape) if recipe else task
        trusted = recipe.bucket.compare(task) if recipe and recipe.bucket else guards.Trusted()
        if trusted is None:
            return None
        if entry.program is None:
            assert recipe is not None
            entry.program = recipe.load(task, self.target(), self._executables)
        elif config.verify:
            entry.program.verify(task)
        return trusted if entry.program and entry.program.function.target == self.target() else None

    def _link(self, entry: Entry) -> bool:
        """Has the core replay the program if it can. False if that has to wait."""
        program = entry.program
        assert program is not None
        obstacle = program.executable.obstacle
        if config.replay and program.function.target.is_replayed and not obstacle:
            with jobs.capture_gate.capturing() as may_start:
                if not may_start:
                    return False
                self._memory.release_caches(program.executable.extra_bytes)
                try:
                    linked = replays.link(entry.name, program.executable, program.interface())
                    entry.kernels, entry.scratch_bytes = linked
                except Exception as error:
                    if backend.is_out_of_memory(error) and backend.has_first_tier():
                        self._entries.drop(entry.name)
                        return False
                    obstacle = str(error).partition("\n")[0]
                    if isinstance(error, replays.RunFailed) and entry.bet:
                        self._give_up(entry, obstacle)
                        return False
            bindings.reserve_scratch(max(x.scratch_bytes for x in self._entries.values()))
        if obstacle:
            totals.not_replayed[obstacle] += 1
        entry.is_linked = True
        return True

    def _give_up(self, entry: Entry, reason: str) -> None:
        """A launch would fail too, and its tape has not left the first tier yet."""
        assert entry.bet is not None and entry.program is not None
        entry.bet.is_won, entry.bet.reason = False, f"its program did not run: {reason}"
        if key := entry.program.executable.key:
            self._failures[key] = reason
        self._entries.drop(entry.name)

    def failure_of(self, program: Program) -> str | None:
        return self._failures.get(program.executable.key)

    def _withdraw(self, entry: Entry) -> None:
        bindings.withdraw_guard(entry.name)
        if entry.kernels:
            self._withdrawn.append(entry)

    def replayed_by(self, tape: Tape) -> Program:
        known = (*self._entries.values(), *self._withdrawn)
        program = next(x.program for x in known if x.name == tape.guard[0])
        assert program is not None
        return program.at_sizes(tape.guard[1:], tape)

    def has_work(self, task: Task) -> bool:
        """False for a sealed tape whose results have all died."""
        return bool(self._guarded(task) or self._find(task) or task.graph.nodes)

    def program_for(self, task: Task) -> Program:
        """Waits for a compile if it has to. After an interrupt it goes on with the same one."""
        if program := self._guarded(task):
            totals.cache_hits += 1
            return program.at_sizes(task.tape.guard[1:], task.tape)
        found = self._find(task)
        if found and not (task.job or self._has_outgrown(found, task)):
            totals.cache_hits += 1
            if config.verify and not found.is_verified:
                jobs.run_to_the_end(lambda: found.verify(task))
            if self._can_guard(task, found) and all(
                x.program is not found for x in self._entries.values()
            ):
                self.add_guard(Entry(program=found), task.tape)
            return found
        moving = moving_sites_among(self._programs_of(task), task.tape)
        task.job = task.job or jobs.Job(lambda: self._make(task, moving, may_pad=found is None))
        try:
            made: Program = task.job.wait()
        finally:
            task.job = None if task.job.has_been_taken else task.job
        if task.is_recorded and self.waits_for_buckets():
            self._regions.cut_at(*self._buckets.take_cuts(task))
        self.adopt(task, Entry(program=made), self._programs_of(task))
        return made

    def _make(self, task: Task, moving_sites: Collection[int], may_pad: bool) -> Program:
        if may_pad and task.identity is not None and self.waits_for_buckets():
            padded = self._buckets.program(task, self.target())
            if padded and not self._memory.shortfall(padded.executable.extra_bytes):
                return padded
        return self.build(task, moving_sites, is_sharded=self.has_mesh)

    def build(
        self,
        task: Task,
        moving_sites: Collection[int],
        is_sharded: bool = False,
        in_background: bool = False,
    ) -> Program:
        """On a compiler's thread."""
        tape, donates = task.tape, config.donate and task.identity is not None
        donations = donations_of(task.graph, tape) if donates else None
        function = GraphFunction(task.graph, tape, self.target(), moving_sites, donations)
        split = self.partitioning_of(function, tape) if is_sharded else None
        executable = self._executables.obtain(function, tape, split, task.cut_at, in_background)
        if backend.has_first_tier() and task.is_recorded and not split:
            store.save(Recipe.of_exact(task, function, executable))
        return Program(function, executable, tape.live, split)

    def adopt(
        self, task: Task, entry: Entry, known: list[Program] | None, trial_runs: int = 0
    ) -> None:
        """From now on the task's tape is this program's. `known` are that tape's others."""
        program = entry.program
        assert program is not None
        if entry.recipe:
            return self.add_guard(entry, trial_runs=trial_runs)
        known = self._programs_of(task, is_sharded=False) if known is None else known
        if len(known) >= _PER_TAPE:  # A tape that keeps needing new ones keeps its newest.
            del known[: -_PER_TAPE // 2]
        if program.function.target == self.target():
            known.append(program)
        if self._can_guard(task, program):
            self.add_guard(entry, task.tape, trial_runs)
        while len(self._by_tape) > 1 and executables.maps_are_scarce():
            self._by_tape.shrink(len(self._by_tape) // 2)
            self._entries.shrink(len(self._entries) // 2)
            self._executables.drop_older_half()
            self._buckets.forget()

    def moving_sites(self, task: Task) -> set[int]:
        return moving_sites_among(self._programs_of(task, is_sharded=False), task.tape)

    def partitioning_of(self, function: GraphFunction, tape: Tape) -> Partitioning | None:
        if not self.has_mesh:
            return None
        given = self._buffers.shardings([tape.inputs[index] for index in function.inputs])
        return partitioning.partition(function.graph, given)

    @staticmethod
    def _can_guard(task: Task, program: Program) -> bool:
        return task.is_recorded and not program.padding and backend.uses_torch_memory()

    def waits_for_buckets(self) -> bool:
        """As with XLA alone. A mesh splits true sizes."""
        return config.buckets and not (backend.has_first_tier() or self.has_mesh)

    def _has_outgrown(self, program: Program, task: Task) -> bool:
        """Whether a tape that has run in a bucket is now to get its exact program."""
        padding: Padding | None = program.padding
        if padding is None:
            return False
        return padding.is_usual(task.identity) or not self.waits_for_buckets()

    def _guarded(self, task: Task) -> Program | None:
        """A guard knows nothing of shardings."""
        if not task.tape.guard or self.has_mesh:
            return None
        entry = self._entries.get(task.tape.guard[0])
        return entry.program if entry else None

    def _find(self, task: Task) -> Program | None:
        return next((x for x in reversed(self._programs_of(task)) if x.serves(task.tape)), None)

    def _programs_of(self, task: Task, is_sharded: bool = True) -> list[Program]:
        """They differ in their outputs, and in which offsets are static."""
        if task.identity is None:
            return []
        shardings = None
        if is_sharded and self.has_mesh:
            shardings = self._buffers.shardings(task.tape.inputs)
            shardings = shardings if any(x and x.num_devices > 1 for x in shardings) else None
        key = task.identity, config.donate, config.checks, config.exact, shardings
        if (known := self._by_tape.get(key)) is None:
            known = self._by_tape[key] = []
        return known
