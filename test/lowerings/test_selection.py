"""The paths that only a GPU or TPU takes are plain JAX, so they are run here on any machine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from torch_xla_lite.lowerings import selection
from torch_xla_lite.lowerings.context import Context, Settings
from torch_xla_lite.lowerings.selection import Selection

ROWS = np.array([3, 1, 3, 5, 0, 3, 1], np.int32)  # 5 is out of bounds.
GOOD = ROWS < 5


def traced_for(platform, function, deterministic=False):
    def traced(*arrays):
        settings = Settings(np.dtype(np.float32), deterministic, False, False)
        with Context(platform, settings, ()).entered():
            return function(*arrays)

    return jax.jit(traced)


@pytest.fixture(params=["dense", "sparse"])
def density(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(selection, "_dwarfs", lambda size, written: True)
    with jax.enable_x64(True):
        yield


@pytest.mark.usefixtures("density")
def test_the_last_write_wins_without_relying_on_order():
    values = np.arange(14.0).reshape(2, 7)
    write = traced_for("cuda", lambda x, i, v: Selection.of(x.shape, {1: i}).write(x, v))
    expected = np.array([[4, 6, -1, 5, -1], [11, 13, -1, 12, -1]])
    np.testing.assert_array_equal(write(-np.ones((2, 5)), ROWS, values), expected)


@pytest.mark.usefixtures("density")
@pytest.mark.parametrize(
    ("dtype", "reduction", "ufunc", "deterministic"),
    [
        (np.float32, "sum", np.add, True),
        (np.complex128, "prod", np.multiply, False),
        (jnp.bfloat16, "sum", np.add, False),
        (np.int8, "prod", np.multiply, False),
        (np.int64, "amin", np.minimum, False),
        (np.bool_, "sum", np.logical_or, False),
    ],
)
def test_colliding_values_are_combined(dtype, reduction, ufunc, deterministic):
    x = (np.arange(10).reshape(5, 2) % 3).astype(dtype)
    values = (np.arange(14).reshape(7, 2) % 9 - 2).astype(dtype)
    expected = x.copy()
    ufunc.at(expected, ROWS[GOOD], values[GOOD])
    reduce = traced_for(
        "cuda", lambda x, i, v: Selection.of(x.shape, {0: i}).reduce(x, v, reduction), deterministic
    )
    np.testing.assert_array_equal(reduce(x, ROWS, values), expected)


@pytest.mark.parametrize(
    ("platform", "deterministic", "sorts"),
    [("cuda", True, True), ("cuda", False, False), ("cpu", True, False)],
)
def test_only_a_deterministic_gpu_sum_pays_for_a_sort(platform, deterministic, sorts):
    add = traced_for(
        platform, lambda x, i, v: Selection.of(x.shape, {0: i}).reduce(x, v), deterministic
    )
    assert ("stablehlo.sort" in add.lower(jnp.ones(5), ROWS, jnp.ones(7)).as_text()) == sorts


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("count", [1, 3])
def test_a_row_write_needs_no_copy_of_the_array(axis, count):
    def write(x, rows):
        chosen = Selection.of(x.shape, {axis: rows})
        return chosen.write(x, x[0, 0, 0] + jnp.ones(chosen.values_shape, x.dtype))

    x = jax.ShapeDtypeStruct((256, 8, 512), np.float32)
    donating = jax.jit(traced_for("cuda", write), donate_argnums=0)
    memory = donating.lower(x, ROWS[:count]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.size // 4


@pytest.mark.parametrize(
    ("reduction", "ufunc"), [("sum", np.add), ("amax", np.maximum), ("prod", np.multiply)]
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32])
def test_rows_of_a_large_array_are_sorted_and_bad_ones_dropped(
    monkeypatch, dtype, reduction, ufunc
):
    monkeypatch.setattr(selection, "_CACHED", 0)
    random = np.random.default_rng(0)
    rows = random.integers(6, size=40, dtype=np.int32)
    x, values = (random.integers(-1, 2, (n, 4, 32)).astype(dtype) for n in (5, 40))
    expected = x.copy()
    ufunc.at(expected, rows[rows < 5], values[rows < 5])
    reduce = traced_for(
        "cuda", lambda x, i, v: Selection.of(x.shape, {0: i}).reduce(x, v, reduction)
    )
    assert "indices_are_sorted = true" in reduce.lower(x, rows, values).as_text()
    np.testing.assert_array_equal(reduce(x, rows, values), expected)
