from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from differentiation import randn, with_gradients
from oracle import assert_same
from torch import nn

from torch_xla_lite.lowerings import convolution
from torch_xla_lite.lowerings.context import current

# Between them these reach every method, in its plain and its transposed role.
LAYERS = {
    "plain": (lambda: nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (1, 2)), (2, 3, 9, 8)),
    "tiny_map": (lambda: nn.Conv2d(4, 6, 3, 2, 1), (2, 4, 3, 2)),
    "pointwise": (lambda: nn.Conv2d(4, 6, 1, 2), (2, 4, 6, 5)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), (2, 4, 8, 7)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, (2, 1), (3, 1), (1, 2), groups=4), (2, 4, 8, 7)),
    "long_kernel": (lambda: nn.Conv1d(2, 4, 19, 3, 4, groups=2), (2, 2, 40)),
    "volume": (lambda: nn.Conv3d(2, 4, 2, (1, 2, 1), 1, groups=2), (1, 2, 3, 4, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(3, 4, 3, 2, 1, (1, 0)), (2, 3, 5, 4)),
    "transposed_dilated": (lambda: nn.ConvTranspose1d(3, 2, 2, 1, 0, 2, dilation=3), (2, 3, 6)),
    "transposed_grouped": (lambda: nn.ConvTranspose1d(4, 6, 2, 1, 1, 2, 2, dilation=3), (2, 4, 6)),
    "transposed_depthwise": (
        lambda: nn.ConvTranspose1d(3, 3, 3, 2, 1, 2, 3, dilation=3),
        (2, 3, 6),
    ),
    "empty_batch": (lambda: nn.Conv2d(3, 4, 3), (0, 3, 5, 5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    make, shape = LAYERS[name]
    assert_same(with_gradients(make().double(), randn(*shape).double()))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(3, 5, (4, 2), (4, 2)), (2, 3, 14, 7)),
        (nn.Conv3d(1, 2, 2, 2), (1, 1, 4, 5, 6)),
        (nn.ConvTranspose1d(5, 3, 3, 3, output_padding=2), (2, 5, 4)),
    ],
    ids=["image", "volume", "transposed"],
)
def test_patch_embedding_as_a_gpu_computes_it(monkeypatch, layer, shape):
    usual, methods = convolution._plan, set()

    def plan(*arguments):
        with replace(current(), platform="cuda").entered():
            methods.add(type(planned := usual(*arguments)))
        return planned

    monkeypatch.setattr(convolution, "_plan", plan)
    assert_same(with_gradients(layer.double(), randn(*shape).double()))
    assert methods == {convolution._Tiled}


@pytest.mark.parametrize(("stride", "padding"), [(2, 1), (1, 6), (1, 1)])
def test_a_dilated_kernel_reads_nothing_between_its_taps(stride, padding):
    x = randn(2, 3, 20, 40)
    x[0, 1, 9, 7], x[1, 0, 8, 20] = torch.nan, torch.inf
    layer = nn.ConvTranspose2d(3, 2, 3, stride, padding, dilation=(2, 3))
    assert_same(lambda device: layer.to(device)(x.to(device)).isfinite())


def test_integers_are_exact():
    x, weight = (randn(1, 2, 5, 5) * 2**26).long(), (randn(2, 2, 3, 3) * 2**26).long()
    assert_same(lambda device: F.conv2d(x.to(device), weight.to(device), padding=1))


def test_second_derivative():
    def penalty(x, weight):
        (slope,) = torch.autograd.grad(
            F.conv2d(x, weight, stride=2).square().sum(), x, create_graph=True
        )
        return slope

    assert_same(with_gradients(penalty, randn(2, 2, 7, 7).double(), randn(3, 2, 3, 3).double()))
