import pytest
import torch
import torch.nn.functional as F
from oracle import DEVICE, assert_close, assert_same

import torch_xla_lite as xl

N = 40_000


def full(value, device, dtype=torch.float32):
    return torch.full((N,), value, dtype=dtype, device=device)


def weights(device):
    return torch.tensor([0, 5, 1, 0, 3, 0.2, 0]).to(device)


SAMPLERS = {
    "uniform": lambda d: full(0, d).uniform_(-2, 5),
    "double uniform": lambda d: full(0, d, torch.float64).uniform_(),
    "normal": lambda d: full(0, d).normal_(3, 0.5),
    "complex normal": lambda d: torch.randn(N, dtype=torch.complex64, device=d).abs(),
    "normal of tensors": lambda d: torch.normal(full(1, d), full(2, d)),
    "log normal": lambda d: full(0, d).log_normal_(0.3, 0.7),
    "exponential": lambda d: full(0, d).exponential_(2.5),
    "cauchy": lambda d: full(0, d).cauchy_(1, 3),
    "geometric": lambda d: full(0, d, torch.int64).geometric_(0.2),
    "bernoulli": lambda d: full(0, d).bernoulli_(0.3) + 2 * torch.bernoulli(full(0.8, d)),
    "integers": lambda d: torch.randint(-3, 10, (N,), device=d),
    "whole range": lambda d: full(0, d, torch.int8).random_(),
    "rrelu": lambda d: F.rrelu(full(-1, d), 0.1, 0.4, training=True),
    "one category": lambda d: weights(d).expand(N, -1).multinomial(1),
    "with replacement": lambda d: weights(d).multinomial(N, replacement=True),
    "second without replacement": lambda d: weights(d).expand(N, -1).multinomial(3)[:, 1],
    "poisson": lambda d: torch.poisson(full(3.5, d)),
    "rare poisson": lambda d: torch.poisson(full(0.05, d)),
    "large poisson": lambda d: torch.poisson(full(1e8, d, torch.float64)),
    "huge poisson": lambda d: torch.poisson(full(1e11, d, torch.float64)),
    "one trial": lambda d: torch.binomial(full(1, d), full(0.8, d)),
    "some trials": lambda d: torch.binomial(full(100, d), full(0.6, d)),
    "many trials": lambda d: torch.binomial(full(1e12, d).double(), full(5e-11, d).double()),
    "large gamma": lambda d: torch._standard_gamma(full(70, d)),
    "binomial": lambda d: torch.binomial(full(60, d), full(0.3, d)),
    "gamma": lambda d: torch._standard_gamma(full(0.4, d)),
    "dirichlet": lambda d: torch._sample_dirichlet((weights(d) + 0.5).expand(N, -1))[:, 2],
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution_is_the_cpus(name):
    """A two-sample Kolmogorov-Smirnov test at a significance of 1e-4."""
    ours, theirs = SAMPLERS[name](DEVICE).cpu(), SAMPLERS[name]("cpu")
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    ours, theirs = (x.flatten().double().sort().values for x in (ours, theirs))
    points = torch.cat([ours, theirs])
    ranks = [torch.searchsorted(x, points, right=True) for x in (ours, theirs)]
    assert (ranks[0] - ranks[1]).abs().max() / N < 2.23 * (2 / N) ** 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_never_reaches_the_upper_bound(dtype):
    unit, coarse = full(0, DEVICE, dtype).uniform_(), full(0, DEVICE, dtype).uniform_(1000, 1024)
    integers = full(0, DEVICE, dtype).random_(0, 256)
    for x, low, high in ((unit, 0, 1), (coarse, 1000, 1024), (integers, 0, 256)):
        assert low <= x.cpu().min() < x.cpu().max() < high


def test_permutations_are_uniform():
    assert torch.randperm(1000, device=DEVICE).cpu().sort().values.tolist() == list(range(1000))
    seen = [tuple(torch.randperm(3, device=DEVICE).tolist()) for _ in range(600)]
    assert len(set(seen)) == 6
    assert all(60 < seen.count(order) < 140 for order in set(seen))


@pytest.mark.parametrize("compile_after", [1, None])
def test_rejection_ends_for_parameters_at_the_edge(compile_after):
    xl.config.compile_after = compile_after

    def program(device):
        trials = torch.tensor([0, -1, 5, 5, 5, 5, 5]).float().to(device)
        p = torch.tensor([0.5, 0.5, 0, -1, 1, 2, torch.nan]).to(device)
        alpha = torch.tensor([0, torch.inf]).to(device)
        empty = torch.poisson(p[:0]), torch._sample_dirichlet(p[:0].view(0, 3))
        return torch.binomial(trials, p), torch.poisson(p[2]), torch._standard_gamma(alpha), empty

    assert_same(program)


def test_rrelu_is_contiguous():
    assert_same(lambda device: F.rrelu(torch.randn(3, 4).to(device).t()), strides=True)


@pytest.mark.parametrize("p", [0.0, 0.25, 1.0])
def test_dropout_scales_what_it_keeps_and_its_gradient_agrees(p):
    x = full(1, DEVICE).requires_grad_()
    y, mask = torch.native_dropout(x, p, True)
    y.sum().backward()
    assert abs(mask.float().mean().item() - (1 - p)) <= 4.5 * (p * (1 - p) / N) ** 0.5
    assert_close((y.detach(), x.grad), (mask.cpu() * (1 / (1 - p) if p < 1 else 0.0),) * 2)


def test_categories_of_weight_zero_are_never_drawn():
    drawn = weights(DEVICE).multinomial(N, replacement=True), weights(DEVICE).multinomial(4)
    assert [set(x.tolist()) for x in drawn] == [{1, 2, 4, 5}] * 2


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda x: (x - 2).multinomial(1), "element < 0"),
        (lambda x: (x * 0).multinomial(1), "sum of probabilities"),
        (lambda x: (x * 2).bernoulli(), "p_in <= 1"),
        (lambda x: torch.poisson(-x), "rate to be non-negative"),
        (lambda x: torch.normal(x, -x), "std >= 0"),
        (lambda x: x.clone().uniform_(2, 3).uniform_(3, 2), "from.* > to"),
        (lambda x: x.clone().random_(2, 3).random_(3, 2), "less than 'to'"),
    ],
)
def test_bad_parameters_raise(sample, message):
    x = torch.ones(3).to(DEVICE)
    with pytest.raises(RuntimeError, match=message):
        sample(x).cpu()
    assert x.sum().item() == 3
