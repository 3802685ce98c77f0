"""Registers xla_lite as PyTorch's PrivateUse1 device, and gives the core its callbacks."""

from typing import Any

import torch

from .. import internals, patches
from ..core import bindings
from ..internals import define_callback
from ..planner import functions
from ..planner.planning import Handlers, Planner
from ..runtime import cuts, memory, worker
from . import autocast, fallback, handlers, module, startup, transfers
from .transfers import DEVICE

# CutReason in csrc/cuts.h.
_CUT_REASONS = {1: "optimizer step", 2: "loop", 3: "pending bound", 4: "checkpoint"}


def _memory(reset_peak: bool) -> list[int]:
    startup.start()
    cuts.release_dead_buffers()
    return worker.call(lambda: memory.figures(reset_peak))


def _define_callbacks() -> None:
    planner = Planner(Handlers(fallback.run_on_cpu, handlers.move_to_device, handlers.variant_of))

    def started(function: Any) -> Any:
        def call(*args: Any) -> Any:
            startup.start()
            return function(*args)

        return call

    define_callback("describe(str name, str overload) -> int[]", started(planner.describe))
    define_callback(
        "plan(int[] key, int[] ints, int[] floats, int generation) -> int[]", planner.plan
    )
    define_callback("cut(int reason) -> ()", lambda reason: cuts.cut(_CUT_REASONS[reason]))
    define_callback("head_start() -> ()", cuts.give_head_start)
    define_callback(
        "upload_zeros(Tensor(a!) self) -> Tensor(a!)",
        lambda x: transfers.transfer(x, torch.zeros((), dtype=x.dtype, device="cpu")),
    )
    define_callback("synchronize() -> ()", lambda: cuts.sync(wait=True))
    define_callback("memory(bool reset_peak) -> int[]", _memory)
    define_callback(
        "transfer(Tensor(a!) target, Tensor source, bool non_blocking) -> Tensor(a!)",
        started(transfers.transfer),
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
    torch.utils.rename_privateuse1_backend(DEVICE)
    bindings.install()
    bindings.claim(functions.OP)
    _define_callbacks()
    torch._register_device_module(DEVICE, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        internals.aten.impl("_has_compatible_shallow_copy_type", _shares_tensor_type, key)
    autocast.register()
    patches.apply()
    # Backward only records here, so handing it to the device's thread would be pure overhead.
    torch.autograd.set_multithreading_enabled(False)
