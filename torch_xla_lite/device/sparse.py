"""Sparse tensors: PyTorch's own, whose indices and values are dense tensors on the device.

PyTorch's kernels serve the ops that reach their data only through other ops. The arithmetic of
sparse gradients and of sparse-dense products is written here in dense ops, and the rest runs on the
CPU.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..planner.call import leaves, map_leaves
from ..planner.procedures import procedure
from ..support import torch_internals
from ..support.counters import timed
from ..support.torch_internals import Function, OpOverload, find_op, is_written, schema_of
from . import fallback
from .transfers import DEVICE, on_device

aten = torch.ops.aten

_IN_EITHER_LAYOUT = """
    _nnz _to_dense _to_sparse _to_sparse.sparse_dim clone copy_
    dense_dim empty.memory_format empty_like resize_as_sparse_ sparse_dim sum values zero_
""".split()  # noqa: SIM905
_PORTABLE = {
    "Sparse": _IN_EITHER_LAYOUT
    + """
    _coalesced_ _dimI _dimV _indices _values indices is_coalesced copy_sparse_to_sparse_
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_resize_
    sparse_resize_and_clear_ zeros.out cat permute unsqueeze sum.dim_IntList native_norm
    _to_sparse_csc _to_sparse_csr add.Tensor add_.Tensor sub.Tensor sub_.Tensor sub.out
    """.split(),  # noqa: SIM905
    "SparseCsr": _IN_EITHER_LAYOUT
    + "ccol_indices col_indices crow_indices row_indices resize_".split(),  # noqa: SIM905
    "": ["_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csc", "_to_sparse_csr"],  # From dense.
}

# Each returns NotImplemented for a call that it leaves to the CPU.
_KERNELS: dict[str, Callable[..., Any]] = {}


def _serves(name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _KERNELS[name] = function
        return function

    return register


def _is_dense(x: Any) -> bool:
    return not isinstance(x, Tensor) or x.layout == torch.strided


def _is_plain(x: Tensor) -> bool:
    """Whether it is a list of entries, with no batches and no blocks."""
    return x.is_sparse or (x.layout in (torch.sparse_csr, torch.sparse_csc) and x.dim() == 2)


def _entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates, which may repeat, and the values."""
    if x.is_sparse:
        return aten._indices(x), aten._values(x)
    by_rows = x.layout == torch.sparse_csr
    starts = x.crow_indices() if by_rows else x.ccol_indices()
    others = x.col_indices() if by_rows else x.row_indices()
    return aten._convert_indices_from_csr_to_coo(starts, others, transpose=not by_rows), x.values()


def _coordinate_tensor(indices: Tensor, values: Tensor, shape: Any, coalesced: bool) -> Tensor:
    result: Tensor = aten._sparse_coo_tensor_unsafe(
        indices, values, shape, dtype=values.dtype, layout=torch.sparse_coo, device=values.device
    )
    aten._coalesced_(result, coalesced)
    return result


def _with_values(x: Tensor, values: Tensor) -> Tensor:
    if x.is_sparse:
        return _coordinate_tensor(aten._indices(x).clone(), values, x.shape, x.is_coalesced())
    result = x.to(values.dtype, copy=True)
    result.values().copy_(values)
    return result


def _places(x: Tensor) -> Tensor:
    """Each entry's coordinates as one number, which sorts as they do."""
    indices = aten._indices(x)
    places: Tensor = indices.new_zeros(indices.shape[1])
    for index, size in zip(indices, x.shape, strict=False):
        places = places * size + index
    return places


@_serves("_coalesce")
def _coalesce(x: Tensor) -> Tensor:
    indices, values = _entries(x)
    if len(values) < 2:
        return _coordinate_tensor(indices.clone(), values.clone(), x.shape, True)
    distinct, slots = _places(x).unique(return_inverse=True)
    summed = values.new_zeros(len(distinct), *values.shape[1:]).index_add_(0, slots, values)
    merged = indices.new_empty(len(indices), len(distinct)).index_copy_(1, slots, indices)
    return _coordinate_tensor(merged, summed, x.shape, True)


@_serves("add.out")
def _add(x: Tensor, y: Tensor, *, alpha: Any = 1, out: Tensor) -> Any:
    if _is_dense(y) or not _is_plain(y) or x.shape != y.shape or not y.sparse_dim():
        return NotImplemented
    if not x.dtype == y.dtype == out.dtype or out.layout != x.layout:
        return NotImplemented
    indices, values = _entries(y)
    values = values if alpha == 1 else values * alpha
    if _is_dense(x):
        if out is not x:
            out.resize_(x.shape).copy_(x)
        return out.index_put_(tuple(indices), values, accumulate=True)
    if not (x.is_sparse and y.is_sparse and x.sparse_dim() == y.sparse_dim()):
        return NotImplemented
    old_indices, old_values = _entries(x)
    joined = torch.cat([old_indices, indices], 1), torch.cat([old_values, values])
    total = _coordinate_tensor(*joined, x.shape, False)
    # Or a sum that lives on, such as a momentum, would grow without end.
    is_long = len(joined[1]) > math.prod(x.shape[: x.sparse_dim()])
    return out.copy_(
        total.coalesce() if is_long or (x.is_coalesced() and y.is_coalesced()) else total
    )


def _scaled(change: Callable[..., Tensor], in_place: bool, x: Any, y: Any) -> Any:
    """By a number, or a tensor of one."""
    if change is torch.mul and _is_dense(x) and not in_place:
        x, y = y, x
    if _is_dense(x) or not _is_dense(y) or (isinstance(y, Tensor) and y.dim()):
        return NotImplemented
    values = aten._values(x) if x.is_sparse else x.values()
    if in_place:
        change(values, y, out=values)
        return x
    return _with_values(x, change(values, y))


for _name, _change in (("mul", torch.mul), ("div", torch.div)):
    _KERNELS[f"{_name}.Tensor"] = functools.partial(_scaled, _change, False)
    _KERNELS[f"{_name}_.Tensor"] = functools.partial(_scaled, _change, True)


@_serves("_to_sparse_csr")
def _to_rows(x: Tensor, dense_dim: int | None = None) -> Any:
    return x.to_sparse().to_sparse_csr() if _is_plain(x) else NotImplemented


@_serves("_to_sparse_csc")
def _to_columns(x: Tensor, dense_dim: int | None = None) -> Any:
    return x.to_sparse().to_sparse_csc() if _is_plain(x) else NotImplemented


@_serves("sparse_mask")
def _sparse_mask(x: Tensor, mask: Tensor) -> Any:
    if not (_is_plain(mask) and x.shape == mask.shape and mask.sparse_dim()):
        return NotImplemented
    if _is_dense(x):
        return _with_values(mask, x[tuple(_entries(mask)[0])])
    if not (
        x.is_sparse and mask.is_sparse and x.sparse_dim() == mask.sparse_dim() and aten._nnz(x)
    ):
        return NotImplemented
    x = x.coalesce()
    present, wanted = _places(x), _places(mask)
    nearest = torch.searchsorted(present, wanted).clamp(max=len(present) - 1)
    is_absent = (present[nearest] != wanted).view(-1, *[1] * x.dense_dim())
    return _with_values(mask, aten._values(x)[nearest].masked_fill(is_absent, 0))


@_serves("mm")
def _mm(a: Tensor, b: Tensor) -> Any:
    sparse, dense = (b, a) if _is_dense(a) else (a, b)
    if not (_is_dense(dense) and on_device(dense) and on_device(sparse) and _is_plain(sparse)):
        return NotImplemented
    if (sparse.sparse_dim(), a.dim(), b.dim()) != (2, 2, 2):
        return NotImplemented
    if a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        raise RuntimeError(
            f"Expected matrices of one dtype that can be multiplied, but got {a.dtype} "
            f"{list(a.shape)} and {b.dtype} {list(b.shape)}."
        )
    (rows, columns), values = _entries(sparse)
    result = dense.new_zeros(a.shape[0], b.shape[1])
    if sparse is a:
        return result.index_add_(0, rows, values[:, None] * b.index_select(0, columns))
    return result.index_add_(1, columns, a.index_select(1, rows) * values)


@_serves("mv")
def _mv(a: Tensor, b: Tensor) -> Any:
    return (a @ b[:, None])[:, 0] if _is_dense(b) and b.dim() == 1 else NotImplemented


@_serves("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not _is_dense(x) or (product := _mm(a, b)) is NotImplemented:
        return NotImplemented
    product = product if alpha == 1 else product * alpha
    return product.add_(x, alpha=beta) if beta else product


@procedure("_embedding_bag_backward", when=lambda call: bool(call.arguments["sparse"]))
def _sparse_bag_gradient(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Any:
    _, sizes, _, count, by_frequency, mode, _, weights, padding = rest
    positions = torch.arange(len(indices), device=DEVICE, dtype=offsets.dtype)
    bags = (torch.searchsorted(offsets, positions, right=True) - 1).clamp(max=len(grad) - 1)
    return aten._embedding_bag_sparse_backward(
        grad, indices, offsets, bags, sizes, count, by_frequency, mode, weights, padding
    )


def _on_cpu(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    def to_host(x: Any) -> Any:
        return (
            x.cpu() if on_device(x) else torch.device("cpu") if isinstance(x, torch.device) else x
        )

    fallback.admit(f"{op.name()} (sparse)")
    names = [argument.name for argument in schema_of(op).arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    with timed("fallback"):
        on_host = {name: map_leaves(to_host, value) for name, value in given.items()}
        results = op(
            *(on_host[name] for name in names[: len(args)]), **{k: on_host[k] for k in kwargs}
        )
        written = {}
        for name in (argument.name for argument in schema_of(op).arguments if is_written(argument)):
            for target, new in zip(leaves(given[name]), leaves(on_host[name]), strict=True):
                if _is_dense(target):
                    target.resize_(new.shape)
                elif not target.is_sparse:
                    target.resize_as_sparse_(new.to(DEVICE))
                written[id(new)] = target.copy_(new)
        moved = map_leaves(
            lambda x: (
                written[id(x)] if id(x) in written else x.to(DEVICE) if isinstance(x, Tensor) else x
            ),
            results,
        )
    return tuple(moved) if len(schema_of(op).returns) > 1 else moved


def _maps_values(op: OpOverload) -> bool:
    """Such as `abs`, which PyTorch applies to the tensor of values."""
    inputs = [x for x in schema_of(op).arguments if not x.is_out and "Tensor" in str(x.type)]
    return torch.Tag.pointwise in op.tags and len(inputs) == 1


@torch_internals.hidden_from_dynamo
def _kernel(name: str, family: str, /, *args: Any, **kwargs: Any) -> Any:
    op = find_op(f"aten::{name}")
    if name in _PORTABLE[family] or _maps_values(op):
        return torch_internals.call_kernel(op, f"{family}CPU", *args, **kwargs)
    result = _KERNELS[name](*args, **kwargs) if name in _KERNELS else NotImplemented
    return _on_cpu(op, *args, **kwargs) if result is NotImplemented else result


def register() -> None:
    for family, portable in _PORTABLE.items():
        dense = [*portable, "_to_sparse_bsc", "_to_sparse_bsr"]
        for name in torch_internals.aten_ops_with_kernel(f"{family}CPU") if family else dense:
            kernel = functools.partial(_kernel, name, family)
            torch_internals.aten.impl(name, kernel, f"{family}PrivateUse1")
