"""The contract of docs/numerics.md: a program gives what its ops give one by one."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from differentiation import randn
from oracle import DEVICE, assert_close, assert_same

import torch_xla_lite as xl

BITS = {"rtol": 0, "atol": 0}
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_chains_of_arithmetic_have_the_cpus_bits(dtype):
    def program(device):
        a, b, c = randn(3, 300, dtype=dtype).to(device)
        return a * b + c, c - a * b, a.square() - b.square(), a * b * c * a, a / b / c, a / (b / c)

    assert_same(program, **BITS)


def test_a_compiled_graph_does_not_merge_its_numbers():
    def steps(x):
        return (
            x + 2.0**23 - 2.0**23,
            x * 1e30 * 1e20 * 1e-30,
            (x.abs() * 0.3).exp().log().isfinite(),
        )

    x = randn(50) * 400
    assert_close(torch.compile(steps, backend="xla_lite")(x.to(DEVICE)), steps(x), **BITS)


MAKERS = [
    *[F.silu, F.gelu, F.mish, F.hardswish, F.leaky_relu, torch.square, torch.exp],
    lambda x: x.abs().log2(),
    lambda x: x.softmax(-1),
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.var(-1, keepdim=True),
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: F.avg_pool1d(x, 3, 1),
    lambda x: F.mse_loss(x, x.flip(0), reduction="none"),
    lambda x: torch.addr(x, x[:, 0], x[0], beta=0),
    lambda x: torch.view_as_real(torch.complex(x, x) * 0.3).flatten(1),
]


def test_every_reader_sees_the_same_result():
    """A sum that took in an unrounded product would leave something on the diagonal."""
    x = randn(6, 16).to(DEVICE)
    diagonals = [(y[:, None] - y[None]).diagonal() for y in (make(x) for make in MAKERS)]
    assert [i for i, diagonal in enumerate(diagonals) if diagonal.cpu().any()] == []


def test_inverse_functions_do_not_cancel():
    functions = [torch.exp, torch.log, torch.sqrt, torch.square, torch.reciprocal, torch.rsqrt]

    def program(device):
        x = torch.tensor([-3e30, -250.0, -2.0, 0.0, 1e-30, 0.5, 120.0, 3e30]).to(device)
        chains = [g(f(x)) for f, g in itertools.product(functions, repeat=2)]
        return *chains, x.exp() * (-x).exp(), x.exp() / x.exp(), x.pow(1.7).log(), x / x.exp()

    assert_same(program, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_mask_removes_nan(dtype):
    def program(device):
        x = torch.tensor([math.nan, math.inf, 2, math.nan], dtype=dtype).to(device)
        keep = torch.arange(4).to(device) > 1
        dropped = torch.ops.aten.native_dropout_backward(x, keep, 2.0)
        masks = keep, keep.to(dtype), keep.long(), keep.byte().float(), torch.eye(4, device=device)
        return *(x * mask for mask in masks), dropped, x.addcmul(x, keep), (x * keep).sum()

    assert_same(program)


@pytest.mark.parametrize("shape", [(5000,), (3, 5000), (5000, 3), (20, 20, 20)], ids=str)
def test_large_reductions_keep_nan_and_roundings(shape):
    x = randn(*shape)
    planted = x.clone()
    planted.view(-1)[x.numel() // 3] = math.nan

    def program(device):
        y, z = x.to(device), planted.to(device)
        found = [z.max(), z.amin(0), z.amax(-1), z.relu().sum(), z.clamp(-1, 1).mean(0)]
        found += [z.norm(math.inf), z.softmax(-1), z.logsumexp(0)]
        return found, [(y.to(dtype).float() - y).abs().max() * 1e3 for dtype in FLOATS[2:]]

    assert_same(program, rtol=1e-5, atol=1e-5)


def test_running_sums_follow_the_cpu():
    """They never fall over weights that are not negative, and stand still over zeros."""
    weights = randn(2, 3000).relu() * randn(3000).exp()
    running = assert_same(lambda device: weights.to(device).cumsum(1), rtol=1.2e-7, atol=0)
    steps = running.cpu().diff()
    assert (steps >= 0).all() and not steps[weights[:, 1:] == 0].any()
    assert_same(lambda device: torch.tensor([3e38, 3e38, -3e38, 1.0]).to(device).cumsum(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_running_products_stay_at_zero_and_at_infinity(dtype):
    large, small = [-(2.0**40)] * 60, [2.0**-40] * 60
    rows = [[3, 0, *large, *large], [3, 1, *small, *large], [3, 1, *large, *small]]
    rows += [[3, 0, *large, math.inf, *large[1:]], [3, 1, *large, 0, *small[1:]]]
    factors = torch.tensor(rows, dtype=dtype)
    assert_same(lambda device: factors.to(device).cumprod(1), rtol=0, atol=1e-37)


def narrow_floats():
    names = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
    return [torch.bfloat16, torch.float16, *(getattr(torch, name) for name in names)]


@pytest.mark.parametrize("target", narrow_floats(), ids=str)
def test_casts_to_narrow_floats_round_and_overflow_as_on_the_cpu(target):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).double()
    values = torch.cat([halves, halves * (1 + 2.0**-30), halves * (1 + 2.0**-11), halves * 1e6])
    sources = [values.to(dtype) for dtype in FLOATS] + [torch.arange(-70_000, 70_000, 7)]
    assert_same(lambda device: [x.to(device).to(target).float() for x in sources], **BITS)


def test_floats_that_no_integer_holds():
    x = torch.tensor([math.nan, math.inf, -math.inf, 3e19, -3e19, 2.0**31, -(2.0**31), 300.7, -1.5])
    targets = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
    assert_same(lambda device: [x.to(device, a).to(b) for a in FLOATS[:3] for b in targets])


def test_equal_values_normalize_to_zero():
    rows = (randn(40, 1) * 30).repeat(1, 700).to(DEVICE)
    found = [
        F.layer_norm(rows, (700,), eps=1e-12),
        F.group_norm(rows.view(40, 2, -1), 1, eps=1e-12),
        F.batch_norm(rows.t(), None, None, training=True, eps=1e-12),
        rows.var(1),
    ]
    assert [x.cpu().count_nonzero() for x in found] == [0] * 4


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(
    "function", [torch.tanh, torch.sigmoid, torch.erf], ids=lambda f: f.__name__
)
def test_functions_saturate_where_the_cpus_do(function, dtype):
    """Within two roundings of the limit, either is right."""
    x = torch.linspace(-40, 40, 1601, dtype=dtype)
    found, expected = function(x.to(DEVICE)).cpu(), function(x)
    assert (found.abs() <= 1).all()
    assert (found.abs() < 1)[expected.abs() < 1 - torch.finfo(dtype).eps].all()


def test_a_fence_keeps_a_chain_in_one_kernel():
    x = randn(64, 64).to(DEVICE)
    text = xl.debug.hlo(((x * x + x).exp() * 0.5 - x).tanh(), optimized=True)
    assert text.count("f32[64,64]{1,0} fusion(") == 1


def test_a_narrow_residual_stream_is_not_computed_again_in_each_layer():
    def instructions(layers):
        x, weight = randn(4, 16).to(DEVICE), randn(16, 16).to(DEVICE)
        for _ in range(layers):
            x = F.layer_norm(x + x @ weight, (16,))
        return xl.debug.hlo(x, optimized=True).count(" = ")

    assert instructions(8) < 2.2 * instructions(4)
