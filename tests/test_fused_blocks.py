"""The fused transformer against PyTorch in float64: in Triton's interpreter, which has no bf16, and on a GPU."""

import copy
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refine3d
from refine3d.kernels import transformer
from refine3d.kernels.attention import attention
from refine3d.kernels.norm import add_norm
from tests.kernel_backends import BACKENDS

TRITON = [backend for backend in BACKENDS if backend.name in ("interpreter", "cuda-triton")]
pytestmark = pytest.mark.parametrize("run", TRITON, ids=lambda backend: backend.name)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def errors(ours, plain, layers, gradients, *inputs):
    """The relative errors of the outputs, and of the gradients of every input and tuned parameter."""

    def results(function, layers, inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        with torch.set_grad_enabled(gradients), torch.autocast(inputs[0].device.type, torch.float16):
            outputs = function(layers, *inputs)
        if not gradients:
            return outputs
        loss = sum((each * noise(*each.shape).to(each.device)).sum() for each in outputs)
        return *outputs, *torch.autograd.grad(loss, [*inputs, *(p for p in layers.parameters() if p.requires_grad)])

    layers = layers.to(inputs[0].device)
    exact = results(plain, copy.deepcopy(layers).double(), [each.double() for each in inputs])
    pairs = zip(results(ours, layers, inputs), exact, strict=True)
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1) for a, b in pairs]).detach()


def uneven(layers):
    """Seeded, and with layer norms that do something."""
    for index, parameter in enumerate(layers.parameters()):
        parameter.data = noise(index + 1, *parameter.shape)[0] / parameter[0].numel() ** 0.5
    return layers


def plain_add_norm(norm, *terms):
    return sum(terms), norm(sum(terms))


@pytest.mark.parametrize("width", [3, 64, 384, 2048])
def test_sum_and_layer_norm(run, width):
    terms = 2 + noise(3, 8, width)[:, 1:], noise(4, 7, width)[1:].half(), noise(5, 7, width)[2:].half()
    assert run(errors, add_norm, plain_add_norm, uneven(nn.LayerNorm(width, 0.1)), True, *terms).max() < 1e-3


def after_frozen_layers(function, norm, x):
    """The norm's terms want no gradient, as in the first block that is tuned."""
    return (x + function(norm, x.detach(), x.detach().half())[1],)


def test_a_layer_norm_after_frozen_layers(run):
    both = (partial(after_frozen_layers, function) for function in (add_norm, plain_add_norm))
    assert run(errors, *both, uneven(nn.LayerNorm(48)), True, noise(3, 7, 48)).max() < 1e-3


def our_attention(_, *qkv):
    return (attention(torch.cat(qkv, dim=2)),)


def plain_attention(_, *qkv):
    heads = (each.unflatten(2, (-1, 64)).transpose(1, 2) for each in qkv)
    return (F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2),)


@pytest.mark.parametrize("tokens", [1, 33, 64, 65, 150, 513])
def test_attention_on_either_side_of_a_tile(run, tokens):
    """The first head's logits are far below zero, where padding would outweigh every token."""
    q, k, v = noise(3, run.afford(3, 1 + (tokens < 100)), tokens, 128).half()
    q[..., :16], k[..., :16] = 8, -8
    assert run(errors, our_attention, plain_attention, nn.Module(), True, q, k, v).max() < 5e-3


def our_stack(blocks, x, position):
    assert transformer.suits(blocks, x), "After an edit to Block, bring `fused` and FUSED up to date."
    return (transformer.fused(blocks, x, position),)


def plain_stack(blocks, x, position):
    for block in blocks:
        x = block(x + position)
    return (x,)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_stack_of_blocks(run, gradients):
    blocks = uneven(nn.ModuleList(refine3d.Block(128) for _ in range(2)))
    assert run(errors, our_stack, plain_stack, blocks, gradients, *noise(2, 2, 19, 128)).max() < 5e-3


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def effect(change, clouds):
    """How far a change to a block moves the embeddings in mixed precision, and how far it should."""
    encoder = uneven(refine3d.PointBERT(3, 4, 8, 8, 64, 1, 8)).to(clouds.device).eval()
    block = encoder.blocks[0]

    @torch.no_grad()
    def embed():
        with torch.autocast(clouds.device.type, torch.float16):
            mixed = encoder(clouds)
        return torch.stack([mixed, encoder(clouds)])

    before = embed()
    with ExitStack() as stack:
        match change:
            case "hook":
                block.norm2.register_forward_hook(lambda layer, inputs, x: -x)
            case "layer":
                block.fc1.__class__ = Doubled
            case "wrapper":
                block.forward = torch.neg
            case "bias":
                block.norm2.bias = None
            case "edit":
                stack.enter_context(mock.patch.object(refine3d.Block, "attention", lambda self, x: x))
            case "lora":
                refine3d.add_lora(block, refine3d.Config(lora_rank=2))
                block.fc1.parametrizations.weight[0].up.data.fill_(1)
        return (embed() - before).norm(dim=(1, 2))


@pytest.mark.parametrize("change", ["hook", "layer", "wrapper", "bias", "edit", "lora"])
def test_a_changed_block_is_not_passed_over(run, change):
    mixed, exact = run(effect, change, noise(2, 16, 3))
    assert exact > 0.05 and mixed == pytest.approx(exact, abs=0.01)
