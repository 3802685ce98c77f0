"""Background compiles take place in another process, which the job survives and outlives."""

import json
import os
import signal
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracle import DEVICE, assert_same, counting, run_python
from processes import finish, start

import torch_xla_lite as xl
from torch_xla_lite.compiler import (
    backend,
    disk_cache,
    executables,
    jobs,
    keys,
    remote,
    tuning_cache,
)
from torch_xla_lite.planner import tables
from torch_xla_lite.runtime.cost_model import CostModel, Machine
from torch_xla_lite.runtime.state import runtime

pytestmark = pytest.mark.usefixtures("needs_kernels")

GPU = Machine(is_cpu=False, has_spare_cores=True, replays=True)


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(CostModel, "price", lambda *_: 0)


def loop(function, size):
    def program(device):
        x, seen = torch.arange(float(size)).to(device), []
        for _ in range(4):
            seen.append(function(x).sum().item())
            runtime.background.wait()
        return seen

    with counting() as added:
        assert_same(program)
    return added


def test_nothing_is_lowered_in_the_jobs_process(monkeypatch):
    xl.config.verify, xl.config.cache_size = False, 0
    monkeypatch.setattr(executables, "lower", None)
    before = xl.metrics.snapshot().seconds.get("lower", 0)
    added = loop(lambda x: x.sin().flip(0) * 2, 41)
    assert (added.compiles, added.executions, added.disk_hits) == (1, 2, 0)
    assert xl.metrics.snapshot().seconds["lower"] > before


def test_the_job_compiles_nothing_to_load_a_program(monkeypatch):
    xl.config.verify = False
    monkeypatch.setattr(backend, "_refused_tuning", None)
    assert loop(lambda x: x.cos().flip(0) * 2, 43).executions == 2


@pytest.mark.parametrize(
    ("machine", "trains", "compile_after", "starts"),
    [
        (GPU, True, None, 1),
        (GPU, False, None, 0),
        (GPU, True, 5, 0),
        (GPU._replace(has_spare_cores=False), True, None, 0),
        (GPU._replace(is_cpu=True, replays=False), True, None, 0),
    ],
)
def test_a_gpus_first_backward_pass_starts_it(machine, trains, compile_after, starts, monkeypatch):
    xl.config.compile_after = compile_after
    tables.replan()
    monkeypatch.setattr(runtime.compiles, "_model", CostModel(machine))
    monkeypatch.setattr(runtime.compiles, "_may_start_early", True)
    monkeypatch.setattr(runtime.executables.process, "start", started := mock.Mock())
    loss = torch.ones(3).to(DEVICE).requires_grad_().sin().tanh().sum()
    if trains:
        loss.backward()
    assert started.call_count == starts


def test_a_users_function_is_never_sent():
    with pytest.raises(remote.StaysHere):
        runtime.executables.process.call(loop, torch.neg, 1)
    doubled = xl.jax_op(lambda x: 2 * x)
    assert loop(lambda x: (doubled(x) if x.device.type == DEVICE else 2 * x).cos(), 42).executions


@pytest.mark.parametrize(("ending", "warns"), [(signal.SIGSEGV, True), (signal.SIGKILL, False)])
def test_a_crash_leaves_the_first_tier_running(ending, warns, monkeypatch):
    process = runtime.executables.process
    call = process.call
    monkeypatch.setattr(runtime.background, "_has_warned", False)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(remote, "_MODULES", {*remote._MODULES, "signal", "_signal"})
        patch.setattr(process, "call", lambda *_: call(signal.raise_signal, ending))
        assert not loop(torch.exp, 30 + ending).executions
        xl.sync()
    assert len(caught) == warns and all("status -11" in str(x.message) for x in caught)
    assert "the compiler has" in xl.metrics.snapshot().decisions[-1].reason


SCRIPT = """
    import json, os, sys, torch, torch_xla_lite as xl
    from torch_xla_lite.runtime.cost_model import CostModel
    from torch_xla_lite.runtime.state import runtime
    CostModel.price = lambda *_: 0
    for _ in range(2):
        torch.ones(5).to("xla_lite").exp().sum().item()
    child = runtime.executables.process._child
    print(json.dumps([child.process.pid, str(child.folder)]), flush=True)
    {ending}
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_nothing_outlives_the_script(ending):
    result = run_python(SCRIPT.format(ending=ending), check=False)
    process, folder = json.loads(result.stdout)
    deadline = time.monotonic() + 120
    while is_running(process) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not (is_running(process) or os.path.exists(folder) or result.stderr)


@pytest.mark.end_to_end
def test_processes_of_one_host_share_a_compile(tmp_path):
    script = """if True:
        import pathlib, sys, time, torch, torch_xla_lite as xl
        x, folder = torch.ones(7).to("xla_lite"), pathlib.Path(sys.argv[1])
        (folder / f"ready{sys.argv[2]}").touch()
        while len(list(folder.glob("ready*"))) < 2:
            time.sleep(0.001)
        assert x.cumsum(0).softmax(0).argmax().item() == 6
        print(xl.metrics.snapshot().compiles, xl.metrics.snapshot().disk_hits)
    """
    logs = [tmp_path / f"log{rank}" for rank in range(2)]
    ranks = [
        start(["-c", script, tmp_path, rank], log, XLA_LITE_COMPILE_AFTER="1")
        for rank, log in enumerate(logs)
    ]
    assert finish(ranks) == [0, 0]
    assert sorted(log.read_text().splitlines()[-1] for log in logs) == ["0 1", "1 0"]


def test_tuning_results_are_merged_and_a_damaged_entry_is_dropped():
    def lent():
        return tuning_cache.lent({"an option": 1})

    def files(options):
        return Path(options["xla_gpu_per_fusion_autotune_cache_dir"])

    with lent() as one, lent() as other:
        (files(one) / "a").write_text("first")
        (files(other) / "b").write_text("second")
    with lent() as later:
        assert {x.name: x.read_text() for x in files(later).iterdir()} == {
            "a": "first",
            "b": "second",
        }
    entry = disk_cache.folder() / keys.tuning_key({"an option": 1})
    entry.write_bytes(entry.read_bytes()[:-3])
    with lent() as after_damage:
        assert not list(files(after_damage).iterdir())
    assert not files(later).exists()


@pytest.mark.skipif(xl.platform() != "cuda", reason="it fills a GPU")
@pytest.mark.slow
def test_the_compiler_gives_its_memory_to_the_job():
    process = runtime.executables.process
    process.stop()
    torch.xla_lite.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    assert jobs.run_to_the_end(lambda: process.call(max, 1, 2)) == 2
    assert torch.cuda.mem_get_info()[0] < free - (200 << 20)
    child = process._child.process
    assert torch.ones(free - (150 << 20), dtype=torch.uint8, device=DEVICE)[-1].item() == 1
    assert child.poll() == -signal.SIGKILL
