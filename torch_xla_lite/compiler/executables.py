"""Finds a graph's executable: in memory, else on disk, else by lowering and compiling it."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..ir.nodes import Call
from ..ir.tape import Tape
from ..ir.verifier import InvalidGraph
from ..lowerings import lazy
from ..lowerings.lazy import jax
from ..support import jax_internals
from ..support.counters import totals
from ..support.locations import Location
from ..support.lru import Lru
from ..support.pacing import pauses_at_calls
from ..support.settings import config
from ..support.stages import announced, stage
from . import (
    backend,
    cudnn,
    disk_cache,
    ffi,
    jobs,
    keys,
    rehearsals,
    replays,
    subnormals,
    tuning_cache,
)
from .function import CheckInfo, GraphFunction
from .partitioning import Partitioning
from .recompiles import RecompileLog
from .remote import CompilerProcess, StaysHere

MAX_PROGRAMS = 256


@dataclass(frozen=True)
class Executable:
    """Attributes:
    loaded: on JAX's own client, unless there is a `load_for_jax`.
    load_for_jax: for one that is loaded to be captured, and may never be launched otherwise.
    options: XLA's, which a load on another device has to repeat.
    source: the text that it was compiled from and its checks, under `config.verify`.
    obstacle: what keeps the core from replaying it.
    targets: of its custom calls, as `_CUSTOM_CALL_TARGETS` names them.
    extra_bytes: what a run allocates on each device besides its inputs, with its `scratch_bytes`.
    """

    loaded: jax.stages.Compiled
    options: dict[str, Any]
    checks: Sequence[CheckInfo]
    source: str | None
    obstacle: str | None
    needs_rehearsal: bool
    home_count: int
    targets: Sequence[str]
    scratch_bytes: int
    extra_bytes: int
    key: str | None = None
    load_for_jax: Callable[[], jax.stages.Compiled] | None = None

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        """For the portable launch."""
        return self.load_for_jax() if self.load_for_jax else self.loaded

    @cached_property
    def results(self) -> Sequence[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.loaded.out_info]

    @cached_property
    def homes(self) -> list[jax.ShapeDtypeStruct]:
        """The memory for results that it takes as its last arguments."""
        return list(self.results[-self.home_count :]) if self.home_count else []

    @cached_property
    def for_capture(self) -> Any:
        return jax_internals.runner_on(replays.capturing_device(), self.loaded, self.options)

    def verify(self, function: GraphFunction, tape: Tape, split: Partitioning | None) -> None:
        """Lowers a function that a cache has found this for, to see that it is the same."""
        with stage("verify"), pauses_at_calls():
            found = _source(lower(function, tape, split).as_text(), function.checks)
        if self.source is not None and self.source != found:
            lines = itertools.zip_longest(self.source.splitlines(), found.splitlines())
            stored, lowered = next(pair for pair in lines if pair[0] != pair[1])
            raise InvalidGraph(
                f"Two different programs have the same key. One has\n{stored}\nand one\n{lowered}"
            )


serialize_executable = lazy.module("jax.experimental.serialize_executable")

# What has to be registered before an executable that calls it is loaded.
_CUSTOM_CALL_TARGETS: dict[str, Callable[[], None]] = {
    "lapack_": jax_internals.load_lapack,
    ffi.TARGET: ffi.register,
    ffi.ENDING: ffi.register,
    subnormals.TARGET: subnormals.mode.apply,
}


def maps_are_scarce() -> bool:
    """Each kernel of a CPU's executable takes memory maps, and a process without any left dies."""
    try:
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
        return 2 * used > int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return False


class Executables:
    def __init__(self) -> None:
        self.recompiles = RecompileLog()
        self.process = CompilerProcess()
        self._in_memory: Lru[str, Executable] = Lru(MAX_PROGRAMS)
        self._lock = threading.Lock()  # Several compilers' threads may come here.

    def drop_older_half(self) -> None:
        with self._lock:
            self._in_memory.shrink(len(self._in_memory) // 2)

    def find(
        self, function: GraphFunction, tape: Tape, split: Partitioning | None, cut_at: Location
    ) -> Executable | None:
        """Without compiling. It starts JAX only for a graph that has been compiled before."""
        with stage("lookup"):
            if (name := _name(function, split)) is None:
                return None
            with self._lock:
                known = self._in_memory.get(keys.of_executable(name)) if self._in_memory else None
            found = known or _load(name, function, split)
        totals.cache_hits += known is not None
        if found and config.verify:
            found.verify(function, tape, split)
        if found and not known:
            self._keep(found, function, cut_at, compiles=False, waited=0.0)
        return found

    def obtain(
        self,
        function: GraphFunction,
        tape: Tape,
        split: Partitioning | None,
        cut_at: Location,
        in_background: bool = False,
    ) -> Executable:
        if found := self.find(function, tape, split, cut_at):
            return found
        start, name = time.perf_counter(), _name(function, split)
        with contextlib.ExitStack() as stack:
            if not in_background:
                calls = sum(isinstance(node, Call) for node in function.graph.nodes)
                notice = f"torch_xla_lite: compiling a program of {calls:,} ops from {cut_at}"
                stack.enter_context(announced(notice))
            if name and not split:
                stack.enter_context(disk_cache.claimed(name))
                if found := self.find(function, tape, split, cut_at):
                    return found
            executable = self._make(function, tape, split, name, in_background)
        totals.compiles += 1
        waited = 0 if in_background else time.perf_counter() - start
        self._keep(executable, function, cut_at, compiles=True, waited=waited)
        return executable

    def _keep(
        self,
        executable: Executable,
        function: GraphFunction,
        cut_at: Location,
        compiles: bool,
        waited: float,
    ) -> None:
        with self._lock:
            self.recompiles.note(function, cut_at, compiles, waited)
            if executable.key:
                self._in_memory[executable.key] = executable

    def _make(
        self,
        function: GraphFunction,
        tape: Tape,
        split: Partitioning | None,
        name: str | None,
        in_background: bool,
    ) -> Executable:
        options = function.wanted_options()
        if in_background and name:
            with contextlib.suppress(StaysHere):
                entry = self.process.call(_compile_to_entry, function, tape, options)
                key = _store(name, entry)
                return replace(_from_entry(entry, function, None), key=key)
        executable = _compile(function, tape, split, options, in_background)
        if name and disk_cache.folder():
            with contextlib.suppress(Exception):  # Not every program can be stored.
                _store(name, _as_entry(executable))
        return replace(executable, key=name and keys.of_executable(name))


def _name(function: GraphFunction, split: Partitioning | None) -> str | None:
    placing = f"{split} {backend.device().id} of {jax.device_count()}" if split else ""
    return function.known_key and keys.of_entry(function.known_key, placing)


def _source(text: str, checks: Sequence[CheckInfo]) -> str:
    return "\n".join([text, *map(repr, checks)])


def lower(
    function: GraphFunction, tape: Tape, partitioning: Partitioning | None
) -> jax.stages.Lowered:
    inputs = function.input_structs()
    if partitioning is None:
        sharding = jax.sharding.make_single_device_sharding(backend.device())
        inputs = [struct.update(sharding=sharding) for struct in inputs]
    if function.target.is_replayed:
        return function.lower_for_replay(*function.scalars(tape), *inputs)
    jitted = function.jitted(**(partitioning.jit_options(function.donated) if partitioning else {}))
    lowered: jax.stages.Lowered = jitted.lower(*function.scalars(tape), *inputs)
    return lowered


def _compile(
    function: GraphFunction,
    tape: Tape,
    partitioning: Partitioning | None,
    wanted_options: dict[str, Any],
    is_polite: bool = False,
) -> Executable:
    options = backend.compiler_options(wanted_options)
    with stage("lower"), pauses_at_calls():
        lowered = lower(function, tape, partitioning)
        module, text = lowered.compiler_ir(), lowered.as_text()
    is_for_gpu = function.target.platform == "cuda"

    def compile_with(chosen: dict[str, Any]) -> Any:
        cudnn.declare_determinism(module, text, chosen)
        tuning = tuning_cache.lent(chosen) if is_for_gpu else contextlib.nullcontext(chosen)
        with stage("compile"), tuning as given, jobs.capture_gate.closed():
            return jobs.compile_politely(lowered, given) if is_polite else lowered.compile(given)

    compiled = None
    if is_for_gpu and (quicker := cudnn.first_choice_options(module, text)):
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # cuDNN may have no such engine.
            compiled = compile_with(options | quicker)
    compiled = compiled or compile_with(options)
    is_captured = function.target.is_replayed and is_for_gpu
    optimized = str(compiled.as_text()) if is_captured else ""
    homes = (len(compiled.out_info) - function.donated) * function.target.is_replayed
    scratch_bytes, extra_bytes = _memory_of(compiled, homes)
    return Executable(
        loaded=compiled,
        options=options,
        checks=function.checks,
        source=_source(text, function.checks) if config.verify else None,
        obstacle=replays.obstacle_in(optimized),
        needs_rehearsal=rehearsals.is_useful(optimized),
        home_count=homes,
        targets=[name for name in _CUSTOM_CALL_TARGETS if name in text],
        scratch_bytes=scratch_bytes,
        extra_bytes=extra_bytes,
    )


def _memory_of(compiled: jax.stages.Compiled, homes: int) -> tuple[int, int]:
    """Its scratch and extra bytes. XLA holds the GIL for long to tell, so they are stored."""
    if (memory := compiled.memory_analysis()) is None:
        return 0, 0
    scratch = int(memory.temp_size_in_bytes)
    fresh = int(memory.output_size_in_bytes - memory.alias_size_in_bytes)
    given = sum(x.size * x.dtype.itemsize for x in compiled.out_info[-homes:]) if homes else 0
    return scratch, scratch + fresh + given


def _compile_to_entry(function: GraphFunction, tape: Tape, options: dict[str, Any]) -> bytes:
    """In the compiler's process."""
    executable = _compile(function, tape, None, options)
    try:
        return _as_entry(executable)
    except Exception as error:
        raise StaysHere(str(error)) from None


def _as_entry(executable: Executable) -> bytes:
    described = {field.name: getattr(executable, field.name) for field in fields(executable)}
    serialized = serialize_executable.serialize(described.pop("loaded"))
    return pickle.dumps((serialized, backend.device().id, described))


def _from_entry(
    entry: bytes, function: GraphFunction, partitioning: Partitioning | None
) -> Executable:
    serialized, made_for, described = pickle.loads(entry)
    for name in described["targets"]:  # A GPU's code is compressed, and does not show them.
        _CUSTOM_CALL_TARGETS[name]()

    def load(device: Any) -> Any:
        with jobs.capture_gate.closed(), backend.our_settings():
            if partitioning:
                return serialize_executable.deserialize_and_load(
                    *serialized, execution_devices=partitioning.devices
                )
            return jax_internals.load_compiled(serialized, made_for, device, described["options"])

    if replays.is_captured(function.target) and not described["obstacle"]:
        described["load_for_jax"] = partial(load, backend.device())
        return Executable(load(replays.capturing_device()), **described)
    return Executable(load(backend.device()), **described)


def _store(name: str, entry: bytes) -> str:
    """Gives the executable's key."""
    key = keys.of_executable(name)
    with stage("store"):
        disk_cache.store(name, key.encode() + entry)
    return key


def _load(
    name: str, function: GraphFunction, partitioning: Partitioning | None
) -> Executable | None:
    if (stored := disk_cache.load(name)) is None:
        return None
    if not stored.startswith((key := keys.of_executable(name)).encode()):
        return None
    try:
        executable = _from_entry(stored[len(key) :], function, partitioning)
    except Exception:
        return None
    totals.disk_hits += 1
    return replace(executable, key=key)
