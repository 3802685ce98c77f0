"""The keys of graphs and executables. Equal keys mean equal programs, in any process."""

import contextlib
import functools
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..ir.nodes import Call, CopyFrom, Graph, Input, RandomState, Result, Scalar, Target, View
from ..lowerings import lazy
from ..lowerings.lazy import jax
from ..support import jax_internals
from ..support.hashing import digest
from ..support.pacing import with_pauses
from . import backend, subnormals

jaxlib = lazy.module("jaxlib")

_PACKAGE = Path(__file__).parent.parent
# Custom calls embed the core's enums, and stored tapes its words and the runtime's classes.
_SHAPE_PROGRAMS = [
    "lowerings",
    "codegen",
    "support",
    "ir",
    "core",
    "compiler",
    "planner",
    "runtime",
    "device",
    "frontends",
]
# JAX's settings that say where things are kept or shown, and shape no program.
_IRRELEVANT = re.compile("cache|log|dump|traceback|pprint|visible_devices")

_layout_key = functools.lru_cache(4096)(lambda layout: digest(layout=layout))


def graph_key(graph: Graph, offsets: Sequence[object], target: Target) -> str | None:
    """`offsets` holds each site's offset, or what stands for it if it is a run-time input.

    None if a kernel has no fingerprint.
    """
    kernels = dict.fromkeys(node.kernel for node in graph.nodes if isinstance(node, Call))
    numbers = {kernel: number for number, kernel in enumerate(kernels)}
    fingerprints = [kernel.fingerprint(target) for kernel in with_pauses(kernels)]
    if None in fingerprints:
        return None
    nodes = []
    for node in with_pauses(graph.nodes):
        detail: object = None
        match node:
            case Call():
                detail = numbers[node.kernel]
            case View() | CopyFrom():
                window = node.window
                detail = _layout_key(window.layout), window.wraps, offsets[window.site]
            case Input() | Result():
                detail = node.index
            case Scalar(source="offsets"):
                detail = offsets[node.index]
            case Scalar():
                detail = node.source, node.index
            case RandomState():
                detail = node.index, node.earlier_draws
        nodes.append((type(node).__name__, _layout_key(node.layout), node.operands, detail))
    return digest(
        target=target,
        kernels=fingerprints,
        nodes=nodes,
        outputs=graph.outputs,
        effects=graph.effects,
    )


def of_entry(function: str, partitioning: str) -> str:
    """Names a graph's executable on disk. It needs no JAX, so a compile can start without that."""
    return digest(function=function, partitioning=partitioning, installation=installation())


def of_executable(entry: str) -> str:
    """Adds all that JAX has to say of it."""
    settings = sorted(item for item in jax.config.values.items() if not _IRRELEVANT.search(item[0]))
    return digest(
        entry=entry,
        backend=_backend(),
        jax_settings={name: repr(value) for name, value in settings},
        options=backend.wanted_options(),
        keeps_subnormals=subnormals.are_mended(),
    )


def installation() -> str:
    """As much of that as can be told without JAX."""
    return digest(
        fixed=_fixed(),
        flags=[os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")],
        cores=len(os.sched_getaffinity(0)),  # XLA splits a CPU's loops among them.
    )


def tuning_key(options: dict[str, Any]) -> str:
    """What XLA's choice of kernels depends on."""
    flags = os.environ.get("XLA_FLAGS")
    return digest(tuning=_backend(), gpu=backend.hardware_name(), options=options, flags=flags)


@functools.cache
def sources_key(*folders: str) -> str:
    files = (file for name in folders for file in sorted((_PACKAGE / name).rglob("*")))
    return digest(sources=[x.read_bytes() for x in files if x.suffix in (".py", ".h", ".cpp")])


@functools.cache
def _fixed() -> str:
    return digest(
        sources=sources_key(*_SHAPE_PROGRAMS),
        torch=str(torch.__version__),
        hardware=[backend.hardware_name(), _processor()],
    )


@functools.cache
def _backend() -> str:
    device = backend.device()
    return digest(
        versions=[jax.__version__, jaxlib.__version__],
        platform=device.client.platform_version,
        libraries=jax_internals.cuda_library_versions() if backend.platform() == "cuda" else None,
    )


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.processor()
