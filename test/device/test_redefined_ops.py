"""Running a notebook's cell again defines its ops again, and PyTorch frees the earlier ones."""

import itertools
from dataclasses import replace

import pytest
import torch
from oracle import DEVICE, assert_close, counting

import torch_xla_lite as xl
from torch_xla_lite.compiler import backend

pytestmark = pytest.mark.both_runners

serials = itertools.count()


@pytest.fixture
def name():
    xl.config.fallback = "allow"
    return f"xla_lite_notebook::op_{next(serials)}"


def define_for_the_cpu(name, function, mutates_args=()):
    return torch.library.custom_op(name, function, mutates_args=mutates_args, device_types="cpu")


def test_each_definition_runs_its_own_kernel(name):
    def run_cell(factor):
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * factor

        x, op = torch.arange(5.0), define_for_the_cpu(name, scale)
        with counting() as added:
            assert_close(op(x.to(DEVICE)), x * factor)
        assert added.fallbacks == {name: 1}

    for factor in range(2, 8):
        run_cell(factor)


def test_it_may_take_other_arguments_and_write_them(name):
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def bump(x: torch.Tensor) -> torch.Tensor:
        return x.add_(1).sum()

    def shift(x: torch.Tensor, by: float) -> torch.Tensor:
        return x + by

    x = torch.ones(3).to(DEVICE)
    assert define_for_the_cpu(name, double)(x).tolist() == [2, 2, 2]
    assert define_for_the_cpu(name, bump, ["x"])(x).item() == 6
    assert define_for_the_cpu(name, shift)(x, 0.5).tolist() == [2.5, 2.5, 2.5]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_lowering_gets_the_new_definitions_shapes(name, is_compiled):
    def run_cell(length):
        def head(x: torch.Tensor) -> torch.Tensor:
            return x[:length] + 1

        x, op = torch.arange(6.0), define_for_the_cpu(name, head)
        op.register_fake(lambda x: x.new_empty(length))
        xl.register_lowering(op)(lambda x: x[:length] + 1)
        torch.compiler.reset()
        call = torch.compile(op, backend="xla_lite") if is_compiled else op
        with counting() as added:
            assert_close(call(x.to(DEVICE)), x[:length] + 1)
        assert added.executions and not added.fallbacks

    for length in (2, 4, 3):
        run_cell(length)


def test_an_artifact_calls_the_new_definition_if_that_has_its_schema(name, tmp_path):
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    def shift(x: torch.Tensor, by: float) -> torch.Tensor:
        return x + by

    op, x = define_for_the_cpu(name, double), torch.ones(2)
    xl.export(lambda x: op(x), x, tmp_path / "model")
    loaded = xl.load(tmp_path / "model")
    assert loaded(x).tolist() == [2, 2]
    define_for_the_cpu(name, triple)
    assert loaded(x).tolist() == [3, 3]
    define_for_the_cpu(name, shift)
    with pytest.raises(ValueError, match="but here that operator is"):
        loaded(x)


@pytest.mark.xla_alone
def test_a_recorded_call_fails_if_its_definition_has_gone(name, needs_kernels, monkeypatch, caplog):
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def define():
        hardware = backend.hardware().type
        return torch.library.custom_op(name, double, mutates_args=(), device_types=hardware)

    target = backend.target  # As on a GPU, where programs call others' kernels.
    monkeypatch.setattr(backend, "target", lambda *x: replace(target(*x), calls_aten=True))
    op, x = define(), torch.ones(2).to(DEVICE)
    op.register_fake(torch.empty_like)
    for _ in range(2):
        assert op(x).tolist() == [2, 2]
    pending = op(x)
    define()
    with pytest.raises(RuntimeError) as raised:
        pending.tolist()
    reason = caplog.text if "logged above" in str(raised.value) else str(raised.value)
    assert "defined again before an earlier call" in reason


def test_a_composites_lowering_gets_the_new_definitions_arguments(name):
    namespace, _, short = name.partition("::")
    for parameters, numbers in ("", ()), (", float by", (0.5,)):
        library = torch.library.Library(namespace, "FRAGMENT")
        library.define(f"{short}(Tensor x{parameters}) -> Tensor")
        library.impl(short, lambda x, by=1: x + by, "CompositeImplicitAutograd")
        xl.register_lowering(name)(lambda x, by=1: x + by)
        x, op = torch.arange(4.0), getattr(getattr(torch.ops, namespace), short)
        with counting() as added:
            assert_close(op(x.to(DEVICE), *numbers), op(x, *numbers))
        assert added.executions
        library._destroy()
