"""A program that calls cuDNN first runs in the background, on zeros, and changes nothing."""

import itertools
import time

import jax
import numpy as np
import pytest
import torch
from oracle import DEVICE, assert_same, counting, run_python
from torch import nn

import torch_xla_lite as xl
from torch_xla_lite.compiler import rehearsals, replays
from torch_xla_lite.core import bindings
from torch_xla_lite.runtime.cost_model import CostModel
from torch_xla_lite.runtime.state import runtime

on_gpu = pytest.mark.skipif(xl.platform() != "cuda", reason="it needs cuDNN")


def test_only_cudnn_needs_one_and_a_users_kernel_forbids_it():
    def calling(*targets):
        return rehearsals.is_useful(" ".join(f'custom_call_target="{x}"' for x in targets))

    assert calling("__cudnn$convForward", "xla_lite_aten") and calling("__cudnn$fmhaSoftmax")
    assert not calling("__cublas$gemm")
    assert not calling("__cudnn$convForward", "__gpu$xla.gpu.triton")


def test_what_is_written_overlaps_nothing():
    def structs(*counts):
        return [jax.ShapeDtypeStruct((count,), np.float32) for count in counts]

    interface = replays.Interface(
        scalars=(),
        arguments=[None, *structs(3, 1000, 129, 700, 0)],
        inputs=range(4),
        donated=2,
        results=structs(1000, 129, 5000, 1),
        slots=range(3),
        checks=0,
        has_only_preconditions=True,
        unverified=(),
        posted=(),
    )
    offsets, nbytes = rehearsals.offsets_of(interface)
    spans = [range(x, x + n) for x, n in zip(offsets, interface.buffer_bytes, strict=True)]
    assert all(x.start % replays.ALIGNMENT == 0 and x.stop <= nbytes for x in spans)
    for home, other in itertools.product(interface.homes, range(len(spans))):
        assert home == other or set(spans[home]).isdisjoint(spans[other])


calls = []


@torch.library.custom_op("rehearsed::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.device.type)
    return 2 * x


doubled.register_fake(torch.empty_like)


@on_gpu
@pytest.mark.parametrize("has_room", [True, False])
def test_training_is_the_same_and_no_custom_call_runs_twice(has_room, monkeypatch):
    opened, rehearsal = [], bindings.rehearsal
    monkeypatch.setattr(bindings, "rehearsal", lambda n: opened.append(n) or rehearsal(n))
    monkeypatch.setattr(rehearsals, "_SPARE_BYTES", 0 if has_room else 1 << 50)
    monkeypatch.setattr(CostModel, "price", lambda *_: 0)
    finished, run_at = [], replays.run_at
    monkeypatch.setattr(replays, "run_at", lambda *x: finished.append(run_at(*x)))

    def program(device):
        calls.clear()
        layers = [nn.Conv2d(8, 8, 3, padding=1, groups=8 if i == 3 else 1) for i in range(17)]
        model, losses = nn.Sequential(*layers).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=True)
        for _ in range(8):
            images, labels = torch.randn(4, 8, 6, 6).to(device), torch.randint(8, (4,)).to(device)
            loss = nn.functional.cross_entropy(model(doubled(images)).mean((2, 3)), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            runtime.background.wait()
        return losses, len(calls), [x.detach() for x in model.parameters()]

    with counting() as added:
        assert_same(program, rtol=1e-3, atol=1e-4)
    assert added.replays and not added.not_replayed
    assert len(opened) == has_room and len(finished) >= 2 + has_room


@on_gpu
def test_the_hole_that_it_leaves_does_not_keep_a_program_from_being_replayed(monkeypatch):
    monkeypatch.setattr(CostModel, "price", lambda *_: 0)
    state, model = torch.zeros(300 << 20, device=DEVICE), nn.Conv2d(1, 32, 3, bias=False).to(DEVICE)
    images, seen = torch.ones(16, 1, 256, 256).to(DEVICE), []
    with counting() as added:
        for _ in range(8):
            state += 1
            seen.append(model(images).mean().item())
            runtime.background.wait()
    assert added.replays and not added.not_replayed and state[-1].item() == 8
    assert seen == pytest.approx([model.weight.sum().item() / 32] * 8, abs=1e-4)


@on_gpu
@pytest.mark.slow
def test_a_job_that_needs_the_memory_waits_for_it():
    runtime.executables.process.stop()
    torch.ones(1).to(DEVICE).item()
    torch.xla_lite.empty_cache()
    most, has_begun = int(0.6 * torch.cuda.mem_get_info()[0]), []

    def hold():
        with bindings.rehearsal(most):
            has_begun.append(True)
            time.sleep(1)

    runtime.background.start(hold, lambda _: None)
    while not (has_begun or runtime.background.is_idle()):
        time.sleep(0.01)
    assert torch.ones(most, dtype=torch.uint8, device=DEVICE)[-1].item() == 1 and has_begun
    torch.xla_lite.empty_cache()


@on_gpu
def test_a_script_may_end_during_one():
    result = run_python("""
        import threading, time, torch, torch_xla_lite as xl
        from torch_xla_lite.compiler import replays
        from torch_xla_lite.runtime.cost_model import CostModel

        CostModel.price = lambda *_: 0
        has_begun, run_at = threading.Event(), replays.run_at
        replays.run_at = lambda *x: (has_begun.set(), run_at(*x))
        layers = [torch.nn.Conv2d(32, 32, size, groups=32) for size in (3, 5, 7)]
        model = torch.nn.Sequential(*layers).to("xla_lite", torch.bfloat16)
        while not has_begun.wait(0.01):
            loss = model(torch.ones(8, 32, 32, 32).bfloat16().to("xla_lite")).sum()
            loss.backward()
            model.zero_grad(), loss.item()
        time.sleep(0.1)
        print(xl.metrics.snapshot().replays)
    """)
    assert (result.stdout, result.stderr) == ("0\n", "")
