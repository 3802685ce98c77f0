import os

import pytest

# Counters must not depend on what earlier runs left on disk, and a fallback must not go unseen.
os.environ["XLA_LITE_CACHE_SIZE"] = "0"
os.environ["XLA_LITE_FALLBACK"] = "error"
os.environ.setdefault("XLA_LITE_VERIFY", "1")
# Or a test of a lowering would compare PyTorch with itself. Tests of the first tier turn that on.
os.environ.setdefault("XLA_LITE_COMPILE_AFTER", "1")
# A test that tries a few shapes means the program for each. Those of buckets turn them on.
os.environ.setdefault("XLA_LITE_BUCKETS", "0")

import torch

import torch_xla_lite as xl
from torch_xla_lite.runtime.runners import pytorch
from torch_xla_lite.runtime.state import runtime

# A suite is steady recompiling, and the one warning would land in whichever test came next.
runtime.executables.recompiles._warned = True

# PyTorch lets convolutions on a GPU use TF32, which the CPU that we compare with does not have.
torch.backends.cudnn.allow_tf32 = False

SETTINGS = [name for name in vars(type(xl.config)) if not name.startswith("_")]


@pytest.fixture(autouse=True)
def isolated():
    """Restores the settings, and fails a test that leaves an error behind for the next."""
    torch.manual_seed(0)
    saved = {name: getattr(xl.config, name) for name in SETTINGS}
    yield
    try:
        xl.sync(wait=True)
    finally:
        for name, value in saved.items():
            setattr(xl.config, name, value)


@pytest.fixture
def needs_kernels():
    if pytorch.hardware() is None:
        pytest.skip(f"this PyTorch has no kernels for {xl.platform()}")
