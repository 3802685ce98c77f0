"""The device's default random number generator, which the core implements."""

import functools
import hashlib

import torch


@functools.cache
def default() -> torch.Generator:
    generator: torch.Generator = torch.ops.xla_lite.default_generator()
    return generator


def seed_from(generator: torch.Generator | None) -> int:
    """One draw of a device's generator, for a random op that falls back."""
    generator = generator or default()
    if generator.device.type != "xla_lite":
        raise RuntimeError(
            f"Expected a 'xla_lite' device type for generator but found '{generator.device.type}'"
        )
    position = generator.initial_seed(), generator.get_offset()
    generator.set_offset(position[1] + 1)
    return int.from_bytes(hashlib.sha256(repr(position).encode()).digest()[:7])
