"""The CPU's quicker routes give what PyTorch's own functions give."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from refine3d.kernels import onednn

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(ours, exact):
    return ((ours.double() - exact).norm() / exact.norm()).item()


@needs_onednn
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-6), (True, 1e-2)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_linear_follows_its_weight(mixed, tolerance, mode):
    """PyTorch does not record an edit through `.data`, so a route that kept a copy of the weight would miss it."""
    spy = mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=torch.ops.mkldnn._linear_pointwise)
    with mode(), spy as rerouted:
        x, weight, bias = randn(96, 3, 100).transpose(0, 2), randn(200, 96), randn(200)
        for _ in range(2):
            with onednn.Routes(), torch.autocast("cpu", enabled=mixed):
                ours = F.linear(x, weight, bias)
            assert error(ours, x.double() @ weight.double().T + bias) < tolerance
            weight.data[5, 7] += 100
    assert rerouted.called != mixed and ours.dtype == (torch.bfloat16 if mixed else torch.float32)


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
