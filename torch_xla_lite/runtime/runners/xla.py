"""Runs a task as one XLA program. A known one is found by its identity, with no graph."""

from collections.abc import Collection, Hashable

from ...compiler import backend, executables, partitioning
from ...compiler.executables import Compile, Executables
from ...compiler.function import GraphFunction, donations_of
from ...compiler.partitioning import Partitioning
from ...ir.nodes import Target
from ...ir.plan import plans
from ...ir.tape import Tape
from ...recorder import bindings
from ...support.counters import totals
from ...support.locations import NOWHERE, Location
from ...support.lru import Lru
from ...support.settings import config
from ...support.torch_internals import has_cuda
from .. import stored_tapes
from ..buckets import Buckets
from ..buffers import BufferTable
from ..expected_buckets import ExpectedBuckets
from ..launches import Launches
from ..prices import exact_trial_runs
from ..programs import Program, Specializations
from ..speculation import Speculation
from ..stored_tapes import StoredTape
from . import Task


def target(has_mesh: bool = False) -> Target:
    # XLA's partitioner cannot split a custom call.
    calls_aten = backend.platform() == "cuda" and has_cuda() and not has_mesh
    exact = config.exact or has_mesh
    return Target(backend.platform(), config.checks, calls_aten=calls_aten, exact=exact)


def _is_recorded(task: Task) -> bool:
    """Whether it is a whole tape of the core's."""
    return isinstance(task.identity, bytes) and len(task.tape.calls) > 0


def _described(call: int) -> tuple[list[int], Location] | None:
    """The results of an ATen op's plan. Others depend on what the process has defined."""
    plan = plans[call]
    if all(step.kernel.is_aten for step in plan.steps):
        return bindings.describe_plan(call).results, plan.location
    return None


class XlaRunner:
    def __init__(
        self,
        buffers: BufferTable,
        found: Executables,
        launches: Launches,
        speculation: Speculation,
        buckets: Buckets,
        expected_buckets: ExpectedBuckets,
    ) -> None:
        self._buffers, self._executables = buffers, found
        self._launches, self._speculation = launches, speculation
        self._known: Lru[Hashable, Specializations] = Lru(
            executables.MAX_PROGRAMS, Specializations.withdraw
        )
        self._serves_first_tier, self._buckets = False, buckets
        self._expected_buckets = expected_buckets

    @property
    def buckets(self) -> Buckets | None:
        """Those that a tape waits for, as it does with XLA alone. A mesh splits true sizes."""
        is_alone = not (self._serves_first_tier or self._buffers.may_be_sharded)
        return self._buckets if is_alone and config.buckets else None

    def has_program(self, task: Task) -> bool:
        return self._specializations(task).find(task.tape) is not None

    def run(self, task: Task) -> None:
        tape = task.tape
        if tape.bucket and (padded := self._in_bucket(task)):
            self._launches.launch(padded, tape, self._speculation.claim(None, tape))
            return self._speculation.note(padded, tape)
        known = self._specializations(task)
        found = known.find(tape)
        is_outgrown = found is not None and self._has_outgrown(found, task)
        program = None if is_outgrown else found
        early_results = self._speculation.claim(program, tape)
        may_pad = found is None and task.identity is not None
        if may_pad and self.buckets and (program := self.buckets.program(task, target())):
            self.adopt(task, program, known)
        elif program is None:
            stored = known.find_stored(tape)
            model = Task(stored.tape, task.identity, task.cut_at) if stored else task
            moving = stored.moving_sites if stored else known.moving_sites(tape)
            program = self.build(model, moving, split_for=tape)
            self.adopt(model, program, known)
        else:
            totals.cache_hits += 1
            if config.verify:
                program.verify(lambda: task.graph, tape)
        self._launches.launch(program, tape, early_results)
        return self._speculation.note(program, tape)

    def _in_bucket(self, task: Task) -> Program | None:
        if self._buffers.may_be_sharded:
            self._expected_buckets.forget()
        return self._expected_buckets.program(task, target())

    def _has_outgrown(self, program: Program, task: Task) -> bool:
        """Whether a tape that has run in a bucket is now to get its exact program."""
        padding = program.padding
        return padding is not None and (padding.is_usual(task.identity) or not self.buckets)

    def build(
        self,
        task: Task,
        moving_sites: Collection[int],
        compile: Compile = executables.compile_now,
        split_for: Tape | None = None,
    ) -> Program:
        """Any thread may call this, unless it names a tape whose inputs may be sharded."""
        tape, donates = task.tape, config.donate and task.identity is not None
        donations = donations_of(task.graph, tape) if donates else None
        function = GraphFunction(
            task.graph, tape, target(self._buffers.may_be_sharded), moving_sites, donations
        )
        split = self.partitioning_of(function, split_for) if split_for else None
        executable = self._executables.obtain(function, tape, split, task.cut_at, compile)
        if self._serves_first_tier and executable.key and not split and _is_recorded(task):
            moving = frozenset(function.dynamic_sites.tolist())
            described = {call: _described(call) for call in set(tape.calls.tolist())}
            known = {call: found for call, found in described.items() if found}
            stored = StoredTape(tape, function.static_sites, moving, known, executable.key)
            stored_tapes.store(stored, tape.calls[0], tape.words, executable.key)
        return Program(function, executable, tape.live, split)

    def adopt(self, task: Task, program: Program, known: Specializations | None = None) -> None:
        """From now on the task's tape is this program's."""
        if known is None:
            if program.function.target != target(self._buffers.may_be_sharded):
                return  # A setting has changed during the compile.
            known = self._specializations(task, is_sharded=False)
            known.trial_runs = exact_trial_runs()
        known.make_room()
        known.add(program)
        if _is_recorded(task):
            known.expect(task.tape, program.function.static_sites)
        while len(self._known) > 1 and executables.maps_are_scarce():
            self._known.shrink(len(self._known) // 2)
            self._executables.drop_older_half()
            self._speculation.forget()
            self._buckets.forget()
            self._expected_buckets.forget()

    def expect(self, task: Task) -> None:
        """Has the next tape with these words compiled, and waited for."""
        self._specializations(task, is_sharded=False).expect(task.tape, None)

    def expect_stored(self, stored: StoredTape) -> None:
        task = Task(stored.tape, stored.tape.words.tobytes(), NOWHERE)
        known = self._specializations(task, is_sharded=False)
        known.stored.append(stored)
        known.trial_runs = exact_trial_runs()
        known.expect(stored.tape, stored.static_sites)

    def reconfigure(self, serves_first_tier: bool) -> None:
        """The core stops expecting any tape, since another program may now be the right one."""
        self._serves_first_tier = serves_first_tier
        self._expected_buckets.forget()
        for known in self._known.values():
            known.withdraw()
            known.trial_runs = 0

    def moving_sites(self, task: Task) -> set[int]:
        return self._specializations(task, is_sharded=False).moving_sites(task.tape)

    def partitioning_of(self, function: GraphFunction, tape: Tape) -> Partitioning | None:
        if not self._buffers.may_be_sharded:
            return None
        given = self._buffers.shardings([tape.inputs[index] for index in function.inputs])
        return partitioning.partition(function.graph, given)

    def _specializations(self, task: Task, is_sharded: bool = True) -> Specializations:
        if task.identity is None:
            return Specializations()
        shardings = None
        if is_sharded and self._buffers.may_be_sharded:
            shardings = self._buffers.shardings(task.tape.inputs)
            shardings = shardings if any(x and x.num_devices > 1 for x in shardings) else None
        key = task.identity, config.donate, config.checks, config.exact, shardings
        if (known := self._known.get(key)) is None:
            known = self._known[key] = Specializations()
        return known
