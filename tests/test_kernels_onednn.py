"""The CPU's quicker routes give what PyTorch's own functions give."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from refine3d.kernels import onednn

needs_bf16 = pytest.mark.skipif(not onednn.has_bf16(), reason="needs a CPU with bf16")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(ours, exact):
    return ((ours.double() - exact).norm() / exact.norm()).item()


@needs_bf16
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-6), (True, 1e-2)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_linear(mixed, tolerance, mode):
    with mode():
        x, weight, bias = randn(96, 3, 100).transpose(0, 2), randn(200, 96), randn(200)
        with onednn.Routes(), torch.autocast("cpu", enabled=mixed):
            ours = F.linear(x, weight, bias)
    assert (weight in onednn._PACKED) == mixed
    assert error(ours, x.double() @ weight.double().T + bias) < tolerance


@pytest.fixture(params=[pytest.param("oneDNN", marks=needs_bf16), "any CPU"])
def packings(request, monkeypatch):
    """Counts the times that a weight is packed. For any CPU, the packed layout is the plain one."""
    counter = mock.Mock(side_effect=torch.ops.mkldnn._reorder_linear_weight)
    if request.param == "any CPU":
        counter.side_effect = lambda weight, rows: weight.clone()
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, weight, *_: x @ weight.T)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", counter)
    return counter


EDITS = {
    "in place": lambda weight, array: weight[5, 7].add_(100),
    "one value through data": lambda weight, array: weight.data[5, 7].add_(100),
    "a hair through data": lambda weight, array: weight.data[5, 7].add_(1e-4),
    "two values exchanged": lambda weight, array: weight.data[5, 6:8].copy_(weight[5, 6:8].flip(0)),
    "all through data": lambda weight, array: weight.data.mul_(2),
    "new data": lambda weight, array: setattr(weight, "data", weight.flip(0)),
    "through an earlier NumPy view": lambda weight, array: array[5, 7:8].fill(100),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_packed_weight_is_kept_until_it_is_edited(packings, edit):
    x, weight = randn(300, 96), torch.nn.Parameter(randn(200, 96))
    array = weight.detach().numpy()
    with onednn.Routes(), torch.autocast("cpu"):
        F.linear(x, weight), F.linear(x, weight)
        assert packings.call_count == 1
        EDITS[edit](weight, array)
        ours = F.linear(x, weight)
        assert packings.call_count == 2
    assert error(ours, x.double() @ weight.double().T) < 1e-2


@pytest.mark.parametrize("offset", [0, 200, -200], ids=["usual", "overflow", "underflow"])
@pytest.mark.parametrize("gradients", [False, True])
def test_attention(offset, gradients):
    q, k, v = randn(3, 2, 4, 33, 8).mul(2).round().bfloat16()  # whole numbers, so that the logits are exact
    q, k = q.clamp(-1, 1), k.clamp(-1, 1)
    q[..., 0], k[..., 0] = offset, 1
    with onednn.Routes(), torch.set_grad_enabled(gradients):
        ours = F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, scale=1.0)
    assert error(ours, (q.double() @ k.double().mT).softmax(-1) @ v.double()) < 2e-2


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.eye(5) > 0}, {"dropout_p": 0.5}, {}])
def test_only_plain_attention_is_rerouted(options):
    with onednn.Routes(), mock.patch.object(onednn, "attention") as attention:
        F.scaled_dot_product_attention(*randn(3, 1, 2, 5, 8).bfloat16(), **options)
    assert attention.called == (not options)


@torch.no_grad()
def test_a_compiled_layer_still_compiles_whole():
    x, weight = randn(300, 96), randn(200, 96)
    layer = torch.compile(lambda x: F.linear(x, weight), backend="eager", fullgraph=True)
    with onednn.Routes(), torch.autocast("cpu"):
        ours = layer(x)
    assert error(ours, x.double() @ weight.double().T) < 1e-2
