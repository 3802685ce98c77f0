"""Registers xla_lite as PyTorch's PrivateUse1 device, and gives the core its callbacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..compiler import backend
from ..compiler.shield import (
    collector,
    define_callback,
    locked,
    lower_shield,
    raise_shield,
    shielded,
)
from ..core import bindings
from ..ir.plan import plans
from ..ir.tape import Tape
from ..ir.task import Task
from ..planner import recordable
from ..planner.planning import Handlers, Planner
from ..runtime import store
from ..runtime.state import runtime
from ..support import counters, torch_internals
from ..support.patches.pytorch import start_autograd_without_threads
from . import (
    autocast,
    fallback,
    foreign_functions,
    handlers,
    module,
    observers,
    second_derivatives,
    single_calls,
    sparse,
    startup,
    transfers,
)
from .transfers import DEVICE


def _started(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        startup.start()
        return function(*args)

    return call


def _unpacked(words: list[int]) -> Tape:
    return Tape.unpack(np.array(words, np.int64))


def _define_planning() -> Planner:
    planner = Planner(Handlers(fallback.run, handlers.move_to_device, handlers.variant_of))
    plans.describe, plans.derive = bindings.describe_plan, planner.derive
    describe = _started(shielded(planner.describe))
    define_callback("describe(str name, str overload) -> int[]", describe)
    expect_training = locked(runtime.compiles.expect_training)

    @shielded
    def route(structure: int, key: list[int]) -> list[int]:
        if torch_internals.is_in_backward():
            expect_training()
        return planner.route(structure, key)

    define_callback("route(int structure, int[] key) -> int[]", route)
    define_callback(
        "plan(int id, bool is_new, int[] key, int[] ints, int[] floats, int[] ranges) -> int[]",
        shielded(planner.plan),
    )
    define_callback(
        "confirm_sizes(int[] key, int[] ints, int[] floats, int[] results) -> int[]",
        shielded(planner.confirm_sizes),
    )
    return planner


def _define_compiling(planner: Planner) -> None:
    compiles = runtime.compiles

    @locked
    def load_stored(start: int) -> None:
        for recipe in store.starting_with(start):
            planner.remember(recipe.plans)
            compiles.add_stored(recipe)

    @locked
    def note_path(packed: list[int], live_bytes: list[int]) -> None:
        """`live_bytes` is empty unless the host now waits for a whole forward pass."""
        tape = _unpacked(packed)
        is_replayed = backend.can_replay() and not runtime.programs.has_mesh
        if is_replayed and runtime.regions.cut_for_overlap(tape.path, live_bytes):
            return
        runtime.regions.note(tape.path, len(tape.inputs))

    @locked
    def consider(name: int, family: int, tape: list[int], runs: int, seconds: float) -> list[int]:
        return [compiles.consider(name, family, _unpacked(tape), runs, seconds)]

    @locked
    def consider_sizes(name: int, tape: list[int], runs: int, seconds: float) -> list[int]:
        return [compiles.consider_sizes(name, _unpacked(tape), runs, seconds)]

    @locked
    def judge(name: int, in_program: list[float], without: list[float]) -> list[int]:
        return list(map(int, compiles.judge(name, in_program, without)))

    def adopt_programs() -> None:
        runtime.background.take_results()
        runtime.background.warn()

    @locked
    def confirm(packed: list[int]) -> list[int]:
        return [runtime.programs.confirm(Task.of(_unpacked(packed)))]

    report = "int[] tape, int runs, float seconds"
    define_callback("load_stored(int start) -> ()", load_stored)
    define_callback("note_path(int[] tape, int[] live_bytes) -> ()", note_path)
    define_callback(f"consider(int name, int family, {report}) -> int[]", consider)
    define_callback(f"consider_sizes(int name, {report}) -> int[]", consider_sizes)
    define_callback("judge(int name, float[] in_program, float[] without) -> int[]", judge)
    define_callback("adopt_programs() -> ()", adopt_programs)
    define_callback("confirm(int[] tape) -> int[]", confirm)


def _define_running() -> None:
    def run_sealed() -> None:
        runtime.cuts.catch_up()
        runtime.cuts.warn()

    def deliver() -> None:
        runtime.cuts.catch_up()
        runtime.errors.tell_core()
        runtime.cuts.deliver()

    def observe_read(seconds: float) -> None:
        for observer in counters.observers:
            observer("read", "host read", seconds)

    @locked
    def memory(reset_peak: bool, trim: bool) -> list[int]:
        runtime.executor.drain()
        if trim:
            runtime.memory.release_caches()
        return runtime.memory.figures(reset_peak)

    define_callback("start() -> ()", startup.start)
    torch_internals.define_op("raise_shield() -> ()", raise_shield)
    torch_internals.define_op("lower_shield() -> ()", lower_shield)
    define_callback("collect_cycles() -> ()", collector.run_if_due)
    define_callback("run_sealed() -> ()", run_sealed)
    define_callback("deliver() -> ()", deliver)
    define_callback("release_dead_buffers() -> ()", runtime.cuts.release_dead_buffers)
    define_callback("observe_read(float seconds) -> ()", observe_read)
    define_callback("lend(int[] buffers, int needed) -> int[]", locked(runtime.executor.lend))
    define_callback(
        "run_call(int plan, Tensor[] tensors, int[] ints, int[] floats) -> Tensor[]",
        locked(single_calls.run_call, uses_jax=False),
    )
    define_callback("synchronize() -> ()", lambda: runtime.cuts.sync(wait=True))
    define_callback("memory(bool reset_peak, bool trim) -> int[]", _started(memory))
    define_callback(
        "transfer(Tensor(a!) target, Tensor source, bool non_blocking) -> Tensor(a!)",
        _started(transfers.transfer),
    )


def _shares_tensor_type(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Lets `Module.to` swap a parameter's data, so tied weights and optimizers stay attached."""
    return all(
        x.layout == torch.strided
        and x.device.type in (DEVICE, "cpu", "cuda")
        and not (x.is_quantized or x.is_nested)
        for x in (a, b)
    )


def register() -> None:
    backend.register()
    start_autograd_without_threads()
    # For those who call autograd's engine directly, past our patch.
    startup.actions.append(lambda: torch.autograd.set_multithreading_enabled(False))
    torch.utils.rename_privateuse1_backend(DEVICE)
    bindings.install()
    bindings.claim(recordable.OP)
    _define_compiling(_define_planning())
    _define_running()
    torch_internals.register_device_module(DEVICE, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        torch_internals.aten.impl("_has_compatible_shallow_copy_type", _shares_tensor_type, key)
    autocast.register()
    sparse.register()
    observers.register()
    foreign_functions.register()
    second_derivatives.register()
