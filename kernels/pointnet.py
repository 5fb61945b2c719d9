"""The patch encoder's PointNet while it is frozen, rearranged so that it does half of the work.

As written, a point goes through fc1, BatchNorm, ReLU and fc2 to give f. Then [the patch's maximum of f, its own f] goes
through fc3, BatchNorm, ReLU and fc4, and the patch takes the maximum again. Three things change, and none changes the
result. A frozen BatchNorm is a scale and a shift, so it folds into the layer before it. fc3 is linear, so its half for
the patch's maximum is needed only once a patch. And its other half composes with fc2 into one smaller matrix.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backend import jit, tl, use_triton


class Folded(NamedTuple):
    """The weights, as (outputs, inputs). H is the width of the first layer."""

    first: Tensor  # (H, C)
    first_bias: Tensor
    to_pool: Tensor  # (2H, H)
    on_patch: Tensor  # (4H, 2H)
    middle_bias: Tensor
    on_point: Tensor  # (4H, H)
    last: Tensor  # (2H, 4H)
    last_bias: Tensor


def fold(
    fc1: nn.Linear, bn1: nn.BatchNorm1d, fc2: nn.Linear, fc3: nn.Linear, bn3: nn.BatchNorm1d, fc4: nn.Linear
) -> Folded:
    def through(fc: nn.Linear, bn: Any) -> tuple[Tensor, Tensor]:
        scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
        return fc.weight * scale[:, None], (fc.bias - bn.running_mean) * scale + bn.bias

    with torch.autocast(fc1.weight.device.type, enabled=False):
        (on_both, bias), first = through(fc3, bn3), through(fc1, bn1)
        on_patch, on_point = on_both.chunk(2, dim=1)
        bias = bias + (on_patch + on_point) @ fc2.bias
        return Folded(*first, fc2.weight, on_patch, bias, on_point @ fc2.weight, fc4.weight, fc4.bias)


def frozen(patches: Tensor, *layers: Any) -> Tensor:
    """(patches, M, C) -> (patches, 2H), through the six layers that `fold` takes, in autocast's precision."""
    device, w = patches.device, fold(*layers)
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else w.last.dtype
    w = Folded(w.first, w.first_bias, *(tensor.to(dtype).contiguous() for tensor in w[2:]))
    sizes = patches.shape[1], len(w.first)
    fits = dtype != torch.float32 and sizes[0] in (16, 32) and sizes[1] in (16, 32, 64, 128) and patches.shape[2] < 16
    with torch.autocast(device.type, enabled=False):
        if torch.compiler.is_compiling():  # a graph must serve any batch, with operators that PyTorch knows
            return pointnet_torch(patches, w)
        if fits and use_triton(device):
            return pointnet_triton(patches.contiguous(), w)
        at_once = (2**21 if patches.is_cpu else 2**27) // (4 * math.prod(sizes))  # on a CPU, what stays in its cache
        return torch.cat([pointnet_torch(some, w) for some in patches.split(max(1, at_once))])


def pointnet_torch(patches: Tensor, w: Folded) -> Tensor:
    h = F.linear(patches, w.first, w.first_bias).relu_().to(w.last.dtype)  # (P, M, H)
    shared = F.linear(F.linear(h, w.to_pool).amax(1), w.on_patch, w.middle_bias)  # (P, 4H)
    h = F.linear(h, w.on_point).add_(shared[:, None]).relu_()  # (P, M, 4H)
    return F.linear(h, w.last).amax(1) + w.last_bias


# On a GPU the arithmetic is the smaller part: for 512 clouds, each pass over h moves 8.6 GB. The kernels never store a
# point's features. One finds each patch's maximum. The other computes the first layer again, which is nearly free, and
# takes the middle layer a slice at a time straight into the last. Tensor cores are so much quicker than the rest that
# even a bias, or handing a patch's row to its points, is best written as a product.


@jit
def tile(pointer: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """A block of a weight, transposed for `tl.dot`."""
    return tl.load(pointer + tl.arange(0, ROWS)[None, :] * STRIDE + tl.arange(0, COLUMNS)[:, None])


@jit
def first_layer(
    patches: tl.tensor, weight: tl.tensor, point: tl.tensor, points: tl.int64, C: tl.constexpr
) -> tl.tensor:
    """Of these points, each as its channels and then ones. The weight (16, H) has the bias and then zeros there."""
    column = tl.arange(0, 16)[None, :]
    x = tl.load(patches + tl.minimum(point, points - 1)[:, None] * C + column, column < C, 1).to(tl.float32)
    return tl.maximum(tl.dot(x, weight, input_precision="tf32"), 0)


@jit(do_not_specialize=["count"])
def pool_kernel(
    tensors: tl.tuple, count: tl.int64, C: tl.constexpr, M: tl.constexpr, H: tl.constexpr, P: tl.constexpr
) -> None:
    """P patches a program, 64 points at a time. With points as columns, most of a maximum lies within a thread."""
    patches, first, out, to_pool = tensors
    first, to_pool = tile(first, H, 16, 16), tile(to_pool, 2 * H, H, H).T
    for at in range(0, P, 64 // M):
        start = tl.program_id(0).to(tl.int64) * P + at
        h = first_layer(patches, first, start * M + tl.arange(0, 64), count * M, C).to(to_pool.dtype)
        pooled = tl.max(tl.dot(to_pool, h.T).reshape(2 * H, 64 // M, M), 2)
        patch = start + tl.arange(0, 64 // M)[None, :]
        tl.store(out + patch * 2 * H + tl.arange(0, 2 * H)[:, None], pooled, patch < count)


@jit(do_not_specialize=["count"])
def pointnet_kernel(
    tensors: tl.tuple, count: tl.int64, C: tl.constexpr, M: tl.constexpr, H: tl.constexpr, P: tl.constexpr
) -> None:
    """P patches a program."""
    SLICE: tl.constexpr = 64
    patches, first, out, shared, on_point, last, last_bias = tensors
    start, point, few = tl.program_id(0).to(tl.int64) * P, tl.arange(0, P * M), tl.arange(0, 16)
    h = first_layer(patches, tile(first, H, 16, 16), start * M + point, count * M, C).to(last.dtype.element_ty)

    total = tl.zeros((P * M, 2 * H), tl.float32)
    owner = (point[:, None] // M == few[None, :]).to(h.dtype)  # one-hot
    shared += tl.minimum(start + few % P, count - 1)[:, None] * 4 * H + tl.arange(0, SLICE)[None, :]
    for at in tl.range(0, 4 * H, SLICE, disable_licm=True):  # hoisted, the addresses would spill
        middle = tl.dot(owner, tl.load(shared + at), tl.dot(h, tile(on_point + at * H, SLICE, H, H)))
        total = tl.dot(tl.maximum(middle, 0).to(h.dtype), tile(last + at, 2 * H, SLICE, 4 * H), total)

    patch, column = start + tl.arange(0, P)[:, None], tl.arange(0, 2 * H)[None, :]
    pooled = tl.max(total.reshape(P, M, 2 * H), 1) + tl.load(last_bias + column)
    tl.store(out + patch * 2 * H + column, pooled, patch < count)


def pointnet_triton(patches: Tensor, w: Folded) -> Tensor:
    (count, size, channels), hidden = patches.shape, len(w.first)
    out = w.last.new_empty(count, 2 * hidden)
    first = F.pad(torch.column_stack([w.first, w.first_bias]).float(), (0, 15 - channels))
    # Tuned on Hopper. Other cards get what fits the smallest one's shared memory and registers.
    hopper = torch.cuda.get_device_capability(patches.device)[0] == 9

    def launch(kernel: Any, points: int, warps: int, stages: int, *rest: Tensor) -> None:
        given = (patches, first, out, *rest), count, channels, size, hidden, points // size
        kernel[(math.ceil(count * size / points),)](*given, num_warps=warps, num_stages=stages, enable_fp_fusion=True)

    with torch.cuda.device_of(patches):
        launch(pool_kernel, 1024, 4 if hopper else 8, 1, w.to_pool)
        rest = F.linear(out, w.on_patch, w.middle_bias), w.on_point, w.last, w.last_bias
        launch(pointnet_kernel, 128 if hopper else 64, 8, 3 if hopper else 2, *rest)
    return out
