"""JAX as this package uses it: its devices and its settings."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from ..core import bindings
from ..ir.nodes import Target
from ..lowerings import lazy
from ..lowerings.lazy import jax
from ..support import cuda_driver, jax_internals, torch_internals
from ..support.import_hooks import before_each_import, on_import
from ..support.locations import user_location
from ..support.pacing import pause_if_due
from ..support.settings import config
from . import forecast

# JAX would take three quarters of a GPU at once, and never more. It reads these when it starts.
_GPU_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"}
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"

# Measured on an H100 or an H200. Two options are best left as XLA has them: at autotuning level 0
# convolutions are 80 times slower, and concurrent scheduling takes up to a third more memory.
_GPU_TUNING: dict[str, Any] = {
    # Triton's matmuls give steps within 8% of cuBLAS's, and compiles up to 9 times as long.
    "xla_gpu_enable_triton_gemm": False,
    # It gives the same steps, and compiles up to 3 times as long.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Merging matmuls that share an input copies their weights: a quarter of decoding's kernel time.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Tiling norms for Triton is half of a transformer's compile. Sinking slices is slow too.
    "xla_disable_hlo_passes": "triton-softmax-rewriter,slice-sinker",
}

DETERMINISM = "xla_gpu_exclude_nondeterministic_ops"

_CPU_TUNING: dict[str, Any] = {
    # Scratch is mapped anew at each run, so less of it makes a training step a tenth quicker.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_ftz": False,  # LLVM is not to count on flushing. See subnormals.py.
    # XLA would give reductions to this library too, where they drop NaN and skip roundings.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
}


def _may_have_pool() -> bool:
    """Asking starts CUDA's driver, which a process that keeps to the CPU should be spared."""
    return "cpu" not in os.environ.get("JAX_PLATFORMS", "").split(",")[:1] and bindings.has_pool(0)


@functools.cache
def uses_cudas_pool() -> bool:
    """Whether XLA allocates from the driver's pool. Not if the user has set it a share, JAX has
    started without us, or the GPU has no pools."""
    chosen = {*_GPU_MEMORY, "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys()
    has_jax_started = _start.is_imported and jax_internals.has_started()
    is_ours = not chosen and not has_jax_started and _may_have_pool()
    return os.environ.get(_ALLOCATOR, "cuda_async" if is_ours else "") == "cuda_async"


def _supported(found: Any) -> Any:
    """JAX calls every maker's GPU "gpu"."""
    runtime = " ".join(found.client.platform_version.split())
    if found.platform in ("cpu", "tpu") or "cuda" in runtime:
        return found
    raise RuntimeError(
        f"Expected JAX to run on a CPU, an NVIDIA GPU or a TPU, but it has {found.device_kind} "
        f"({runtime}). xla_lite does not support ROCm or other platforms. Set JAX_PLATFORMS=cpu to "
        "use the CPU."
    )


def _start_jax() -> Any:
    ours = {name: value for name, value in _GPU_MEMORY.items() if name not in os.environ}
    if "XLA_CLIENT_MEM_FRACTION" in os.environ:  # JAX refuses to be given both spellings.
        ours.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
    if uses_cudas_pool() and _ALLOCATOR not in os.environ:
        ours[_ALLOCATOR] = "cuda_async"
    os.environ.update(ours)
    try:
        return _supported(jax.local_devices()[0])
    finally:
        for name in ours:
            del os.environ[name]


class _Place(NamedTuple):
    platform: str
    gpu_ordinal: int

    def __str__(self) -> str:
        return f"cuda:{self.gpu_ordinal}" if self.platform == "cuda" else self.platform


def _place_of(found: Any) -> _Place:
    if found.platform == "gpu":
        return _Place("cuda", int(found.local_hardware_id))
    return _Place(found.platform, -1)


class _Start:
    """How far JAX has come.

    Note [JAX starts late]
    Where the platform can be foretold, the first tier runs without JAX. From then on whoever
    imports JAX starts it, so that it has our settings for memory even if the user's code is first.
    If JAX then has another platform or none, the tensors are where they are, and nothing is
    compiled.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Never held while waiting for JAX's import.
        self.is_imported = False
        self.foretold: _Place | None = None
        self.process: int | None = None  # That has foretold it.
        self.device: Any = None
        self.failure: str | None = None
        self.has_warned = False


_start = _Start()


def _start_as_foretold() -> None:
    try:
        found = _start_jax()
    except Exception as error:
        reason = f"it failed to start: {' '.join(str(error).split())}"
    else:
        if _place_of(found) == _start.foretold:
            _start.device = found
            return
        reason = f"it has chosen {_place_of(found)}."
    _start.failure = (
        f"Expected JAX to run on {_start.foretold}, where xla_lite has its tensors, but {reason} "
        "`python -m torch_xla_lite doctor` checks the installation."
    )


def can_compile() -> bool:
    """Starts JAX. False if that does not give the platform that was foretold."""
    if _start.device is None:
        lazy.import_jax()
        with _start.lock:
            _start.is_imported = True
            if _start.device is None and _start.foretold is None:
                _start.device = _start_jax()
            elif _start.device is None and _start.failure is None:
                _start_as_foretold()
    return _start.device is not None


def warn() -> None:
    """On a user's thread."""
    if _start.failure and not _start.has_warned:
        _start.has_warned = True
        message = f"xla_lite compiles nothing, and stays on PyTorch's kernels. {_start.failure}"
        warnings.warn_explicit(message, UserWarning, *user_location())


def _after_import(_: object) -> None:
    _start.is_imported = True
    if _start.process == os.getpid():
        can_compile()


def register() -> None:
    if "jax" not in sys.modules:
        jax_internals.clean_up_as_if_imported_now()
    on_import("jax", _after_import)
    before_each_import(pause_if_due)  # A background thread imports it.


def has_started() -> bool:
    return _start.device is not None


def device() -> Any:
    """This process's first device on JAX's default backend. Starts JAX."""
    if not can_compile():
        raise RuntimeError(f"This needs XLA. {_start.failure}")
    return _start.device


@functools.cache
def _place() -> _Place:
    if _start.foretold is None and config.compile_after != 1 and (name := forecast.platform()):
        _start.foretold, _start.process = _Place(name, 0 if name == "cuda" else -1), os.getpid()
    return _start.foretold or _place_of(device())


def platform() -> str:
    """Where programs run: "cpu", "cuda" or "tpu"."""
    return _place().platform


def gpu_ordinal() -> int:
    """-1 if programs do not run on a GPU."""
    return _place().gpu_ordinal


def hardware_name() -> str:
    """As JAX gives it."""
    if platform() == "cuda":
        return cuda_driver.name(gpu_ordinal())
    return "cpu" if platform() == "cpu" else str(device().device_kind)


@functools.cache
def hardware() -> torch.device | None:
    """PyTorch's name for what XLA runs on, if it has kernels for that."""
    if platform() == "cuda" and torch_internals.has_cuda():
        return torch.device("cuda", gpu_ordinal())
    return torch.device("cpu") if platform() == "cpu" else None


def has_first_tier() -> bool:
    return config.compile_after != 1 and hardware() is not None


def can_replay() -> bool:
    return platform() == "cuda" and hardware() is not None


def uses_torch_memory() -> bool:
    """Whether tensors are in PyTorch's memory as a rule, and not in XLA's buffers."""
    return has_first_tier() or (can_replay() and config.replay)


def target(has_mesh: bool = False) -> Target:
    # XLA's partitioner cannot split a custom call.
    return Target(
        platform(),
        config.checks,
        calls_aten=platform() == "cuda" and hardware() is not None and not has_mesh,
        exact=config.exact or has_mesh,
        is_replayed=can_replay() and not has_mesh,
    )


def _tuning() -> dict[str, Any]:
    return {"cpu": _CPU_TUNING, "cuda": _GPU_TUNING}.get(platform(), {})


@functools.cache
def _refused_tuning() -> set[str]:
    """XLA renames and retires its options, and refuses any that it does not know."""
    known = dict(_tuning())
    while True:
        try:
            jax.jit(lambda: ()).lower().compile(known)
            return _tuning().keys() - known.keys()
        except jax.errors.JaxRuntimeError as error:
            if not (refused := [name for name in known if name in str(error)]):
                raise
            del known[refused[0]]


def wanted_options(deterministic: bool = False, is_replayed: bool = False) -> dict[str, Any]:
    """Ours, less any that the user sets in XLA_FLAGS.

    `deterministic` says that the program's ops asked for that, even if the mode has ended since.
    """
    # Otherwise XLA may drop the rounding in float32 -> bfloat16 -> float32.
    options: dict[str, Any] = {"xla_allow_excess_precision": False, **_tuning()}
    if platform() == "cuda" and (deterministic or torch.are_deterministic_algorithms_enabled()):
        options[DETERMINISM] = True
    # Ranks compile different programs, at different times.
    if _start.is_imported and jax.distributed.is_initialized():
        options["xla_gpu_shard_autotuning"] = False
    flags = os.environ.get("XLA_FLAGS", "")
    options = {name: value for name, value in options.items() if f"--{name}" not in flags}
    if is_replayed and platform() == "cuda":  # XLA's own graphs cannot be captured in ours.
        options["xla_gpu_enable_command_buffer"] = ""
    return options


def compiler_options(wanted: dict[str, Any] | None = None) -> dict[str, Any]:
    """Those that XLA takes. Finding out costs a compile, which a process that loads is spared."""
    wanted = wanted_options() if wanted is None else wanted
    return {name: value for name, value in wanted.items() if name not in _refused_tuning()}


def _enter_our_settings(stack: ExitStack) -> None:
    for setting in (
        jax_internals.outside_any_trace(),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.threefry_partitionable(True),
    ):
        stack.enter_context(setting)


@contextmanager
def our_settings() -> Iterator[None]:
    """JAX's settings as lowerings expect them, for this thread alone. It does not import JAX."""
    with ExitStack() as stack:
        if _start.is_imported:
            _enter_our_settings(stack)
        else:
            stack.callback(setattr, lazy.thread, "before_use", lazy.thread.before_use)
            lazy.thread.before_use = functools.partial(_enter_our_settings, stack)
        yield


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text
