"""The process that lowers and compiles in the background.

There that takes neither the program's GIL nor its memory, and a crash or XLA's messages stay there.
"""

import contextlib
import gc
import io
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from ..core import bindings
from ..ir.verifier import InvalidGraph
from ..lowerings import Lowering, load_all
from ..lowerings.lazy import jax
from ..support.counters import totals
from ..support.pacing import pause_if_due
from ..support.settings import config
from ..support.torch_internals import OpOverload, find_op
from . import backend, jobs, replays

T = TypeVar("T")

_IDLE_SECONDS = 60
_NICENESS = 7
_SETTINGS = "buckets", "cache_dir", "cache_size", "checks", "donate", "exact", "verify"
_PACKAGE = __name__.partition(".")[0]
# Nothing of the user's is sent, since loading that could run their script again.
_MODULES = {_PACKAGE, "builtins", "collections", "copyreg", "dataclasses", "functools", "pathlib"}
_MODULES |= {"jax", "jaxlib", "ml_dtypes", "numpy", "torch"}
# The collector would slow its imports and its lowering, so it runs between requests.
_MAIN = f"import gc, os; gc.disable(); os.nice({_NICENESS}); from {__name__} import serve; serve()"


class StaysHere(Exception):
    """The work has to be done in this process, as it calls a user's function."""


class CompilerDied(RuntimeError):
    pass


def _our_lowering(op: str, number: int) -> Lowering:
    return [lowering for lowering in load_all() if lowering.op == op][number]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        pause_if_due()
        if isinstance(value, OpOverload):
            return find_op, (value.name(),)
        if isinstance(value, Lowering):
            functions = [lowering.function for lowering in load_all() if lowering.op == value.op]
            return _our_lowering, (value.op, functions.index(value.function))
        is_named = isinstance(value, type | FunctionType)
        if is_named and value.__module__.partition(".")[0] not in _MODULES:
            raise pickle.PicklingError(f"{value} is the user's")
        return NotImplemented


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection
    folder: Path  # Its temporary files, and its messages.


class CompilerProcess:
    """It starts when it is needed, and ends when it has been idle for a minute."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._child: _Child | None = None  # Guarded by _lock, as are the next two.
        self._timer: threading.Timer | None = None
        self._is_busy = False

    def start(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._child and self._child.process.poll() is not None and not self._is_busy:
                self.stop()
            self._child = self._child or _spawn()
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
            self._timer.name, self._timer.daemon = "xla_lite compiler's timer", True
            self._timer.start()

    def stop(self) -> None:
        with self._lock:
            child, self._child = self._child, None
            if child is None:
                return
            bindings.set_compiler_process(0)
            if child.process.poll() is None:
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()
            shutil.rmtree(child.folder, ignore_errors=True)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """From one background thread at a time, which gets ready to load while it waits."""
        request = io.BytesIO()
        settings = {name: getattr(config, name) for name in _SETTINGS}
        try:
            _Pickler(request).dump((settings, _plain_jax_settings(), function, arguments))
        except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
            raise StaysHere from error
        with self._lock:
            self.start()
            if (child := self._child) is None:
                raise StaysHere
            self._is_busy = True
        try:
            with jobs.open_to_finalizers():
                child.connection.send_bytes(request.getbuffer())
            _get_ready_to_load()
            with jobs.open_to_finalizers():
                outcome, seconds = child.connection.recv()
        except (EOFError, OSError):
            raise self._death_of(child) from None
        finally:
            self._is_busy = False
        self.start()  # For its timer.
        for stage, spent in seconds.items():
            totals.seconds[stage] = totals.seconds.get(stage, 0) + spent
        if isinstance(outcome, Exception):
            raise outcome
        result: T = outcome
        return result

    def _stop_if_idle(self) -> None:
        with self._lock:
            if not self._is_busy:
                self.stop()

    def _death_of(self, child: _Child) -> Exception:
        code = child.process.wait()
        lines = [""]
        with contextlib.suppress(OSError):
            lines += (child.folder / "log").read_text(errors="replace").splitlines()
        self.stop()
        if code == -signal.SIGKILL:  # By the core, or by Linux.
            return MemoryError("the compiler has had to give up its memory")
        return CompilerDied(f"the compiler has ended with status {code}. {lines[-1]}".strip())


def _get_ready_to_load() -> None:
    if backend.can_compile() and replays.is_captured(backend.target()):
        with jobs.capture_gate.closed(), contextlib.suppress(Exception):  # The load will tell.
            replays.capturing_device()


def _plain_jax_settings() -> dict[str, Any]:
    values = jax.config.values.items() if "jax" in sys.modules else ()
    plain = ((name, x) for name, x in values if type(x) in (bool, int, float, str, type(None)))
    return {name: x for name, x in plain if not name.endswith(("platforms", "visible_devices"))}


def _spawn() -> _Child:
    folder = Path(tempfile.mkdtemp(prefix="xla_lite_compiler_"))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "TMPDIR": str(folder),
        "OMP_NUM_THREADS": "1",
        "XLA_LITE_COMPILE_AFTER": "1",  # It has no first tier, and so asks JAX for its device.
        "XLA_LITE_CORE": str(bindings.path),
        "JAX_PLATFORMS": backend.platform(),
    }
    if is_gpu := backend.platform() == "cuda":
        variables["JAX_CUDA_VISIBLE_DEVICES"] = str(backend.gpu_ordinal())
        # It keeps no memory between its uses, whatever share the user has given JAX.
        variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    ours, theirs = socket.socketpair()
    with theirs, open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, str(os.getpid())],
            stdin=theirs.fileno(),
            stdout=log,
            stderr=log,
            env=os.environ | variables,
            process_group=0,  # Ctrl-C must not reach it. A session would undo its niceness.
        )
    if is_gpu:
        bindings.set_compiler_process(process.pid)
    return _Child(process, Connection(ours.detach()), folder)


def serve() -> None:
    """The other process's main function."""
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    jobs.start_thread(_answer_requests, "xla_lite lowering").join()


def _answer_requests() -> None:
    """Not on the main thread, whose stack is too small for XLA's passes."""
    connection = Connection(os.dup(0))
    with contextlib.suppress(Exception):  # The request will say what is wrong.
        backend.compiler_options()
        load_all()
    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            connection.send((_answer(connection.recv_bytes()), totals.seconds))
            totals.seconds.clear()
            gc.collect()


def _answer(request: bytes) -> Any:
    try:
        backend.device()  # A GPU in exclusive mode takes no second process.
        settings, jax_settings, function, arguments = pickle.loads(request)
        for name, value in settings.items():
            setattr(config, name, value)
        for name in jax_settings.keys() & jax.config.values.keys():
            if jax.config.values[name] != jax_settings[name]:
                jax.config.update(name, jax_settings[name])
    except Exception as error:
        return MemoryError(str(error)) if backend.is_out_of_memory(error) else StaysHere(str(error))
    try:
        with backend.our_settings():
            return function(*arguments)
    except (InvalidGraph, StaysHere) as error:
        return error
    except Exception as error:
        return (MemoryError if backend.is_out_of_memory(error) else RuntimeError)(str(error))


def _end_with(parent: int) -> None:
    """Its forked workers share its end of the connection, so that may outlive it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
