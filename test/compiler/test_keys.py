"""Whatever changes a program changes its key, and `config.verify` notices if it does not."""

import os
import random
from dataclasses import replace

import jax
import pytest
import torch
from oracle import DEVICE

import torch_xla_lite as xl
from torch_xla_lite.compiler import backend, keys
from torch_xla_lite.core import bindings
from torch_xla_lite.ir.decoding import Decoder
from torch_xla_lite.ir.layout import Layout
from torch_xla_lite.ir.nodes import Target
from torch_xla_lite.ir.passes import eliminate_dead_code

pytestmark = pytest.mark.xla_alone

pick = xl.jax_op(lambda a, b, first: 2 * (a if first else b))

CHOICES = {
    "dtype": [torch.float32, torch.float64, torch.bfloat16],
    "width": [4, 5],
    "transposed": [False, True],
    "op": [torch.sub, torch.div, torch.atan2],
    "swapped": [False, True],
    "row": [0, 1, 2],
    "exponent": [2, 3, 0.5, -0.5],
    "dim": [0, 1],
    "picked": [True, False],
    "written": [0, 1],
    "outputs": [(0,), (1,), (0, 1), (1, 0)],
    "platform": ["cpu", "tpu"],
    "checks": [True, False],
}


def key_of(dtype, width, transposed, op, swapped, row, exponent, dim, picked, **rest):
    xl.sync()
    a, b = (torch.ones(width, width, dtype=dtype).to(DEVICE) for _ in range(2))
    x, y = a.neg(), (b.t() if transposed else b).abs()
    z = (op(y, x) if swapped else op(x, y)) * y[row]
    z = pick(z.pow(exponent), x.cumsum(dim), picked)
    z[rest["written"]].zero_()
    results = [(z, z.sin())[i] for i in rest["outputs"]]
    tape = bindings.snapshot(results)
    graph = Decoder(tape.words).graph_of_views(tape.live, [Layout.of(x) for x in results])
    target = Target(rest["platform"], rest["checks"])
    with backend.our_settings():
        return keys.graph_key(eliminate_dead_code(graph), tape.offsets.tolist(), target)


@pytest.mark.parametrize("seed", range(5))
def test_changing_one_thing_in_a_graph_gives_another_key(seed):
    rng = random.Random(seed)
    chosen = {name: rng.choice(values) for name, values in CHOICES.items()}
    key = key_of(**chosen)
    assert key is not None and key == key_of(**chosen)
    for name, values in CHOICES.items():
        other = rng.choice([value for value in values if value != chosen[name]])
        assert key_of(**chosen | {name: other}) not in (key, None), name


def test_an_executables_key_covers_jaxs_settings_and_the_cores(monkeypatch):
    usual = keys.of_executable(keys.of_entry("function", ""))
    with jax.default_prng_impl("rbg"):
        assert keys.of_executable(keys.of_entry("function", "")) != usual
    assert keys.of_executable(keys.of_entry("function", "")) == usual
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(999))
    assert keys.of_executable(keys.of_entry("function", "")) != usual


def test_verify_catches_two_programs_with_one_key(monkeypatch):
    xl.config.verify = True
    monkeypatch.setattr(keys, "of_entry", lambda *_: "one for all")
    x = torch.ones(61).to(DEVICE)
    x.sin().cpu()
    with pytest.raises(RuntimeError, match=r"same key\. One has\n.+\nand one"):
        x.cos().cpu()


def test_a_portable_target_has_its_own_key():
    x = torch.ones(2).to(DEVICE).neg()
    tape = bindings.snapshot([x])
    graph = Decoder(tape.words).graph_of_views(tape.live, [Layout.of(x)])
    target = Target("cpu", True)
    found = {keys.graph_key(graph, [0] * 9, t) for t in (target, replace(target, portable=True))}
    assert len(found) == 2
