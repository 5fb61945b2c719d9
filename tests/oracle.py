"""PointBERT in plain PyTorch, computed the way the research code computes it.

The tests compare against it and the benchmarks time it. It reads a released checkpoint's tensors as they are,
and shares no code with the model. Its grouping and augmentation are the kernel benchmark's baseline.
"""

import torch
import torch.nn.functional as F

from refine3d.kernels.baseline import augment as augment
from refine3d.kernels.baseline import group as group


class Oracle:
    def __init__(self, state, groups=512, group_size=32, heads=6, fused_attention=False):
        self.w = {key.removeprefix("module.").removeprefix("point_encoder."): state[key].clone() for key in state}
        self.groups, self.group_size, self.heads, self.fused_attention = groups, group_size, heads, fused_attention
        self.depth = sum(key.endswith("attn.qkv.weight") and key.startswith("blocks.") for key in self.w)

    def tune(self, block):
        return [w.requires_grad_() for key, w in self.w.items() if key.startswith(f"blocks.blocks.{block}.")]

    def layer(self, function, name, x):
        return function(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.w[f"{name}.bias"])

    def convolutions(self, name, x):
        x = self.layer(F.conv1d, f"{name}.0", x)
        x = F.batch_norm(x, *(self.w[f"{name}.1.{k}"] for k in ("running_mean", "running_var", "weight", "bias")))
        return self.layer(F.conv1d, f"{name}.3", x.relu_())

    def attention(self, name, x):
        q, k, v = self.layer(F.linear, f"{name}.qkv", x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused_attention:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        return self.layer(F.linear, f"{name}.proj", mixed.transpose(1, 2).flatten(2))

    def __call__(self, clouds):
        """Unit embeddings. Autograd records nothing before the first tensor that `tune` marked."""
        return self.layers(*group(clouds, self.groups, self.group_size))

    def layers(self, patches, centers):
        x = self.convolutions("encoder.first_conv", patches.flatten(0, 1).transpose(1, 2))
        x = torch.cat([x.max(2, keepdim=True).values.expand_as(x), x], 1)
        x = self.convolutions("encoder.second_conv", x).max(2).values
        x = self.layer(F.linear, "reduce_dim", x.view(len(centers), self.groups, -1))
        position = self.layer(F.linear, "pos_embed.2", F.gelu(self.layer(F.linear, "pos_embed.0", centers)))
        x = torch.cat([self.w["cls_token"].expand(len(x), -1, -1), x], 1)
        position = torch.cat([self.w["cls_pos"].expand(len(x), -1, -1), position], 1)
        for block in (f"blocks.blocks.{index}" for index in range(self.depth)):
            x = x + position
            x = x + self.attention(f"{block}.attn", self.norm(f"{block}.norm1", x))
            hidden = F.gelu(self.layer(F.linear, f"{block}.mlp.fc1", self.norm(f"{block}.norm2", x)))
            x = x + self.layer(F.linear, f"{block}.mlp.fc2", hidden)
        x = self.norm("norm", x)
        return F.normalize(torch.cat([x[:, 0], x[:, 1:].max(1).values], -1) @ self.w["pc_projection"], dim=-1)


def loss(z_points, objects, labels, z_text, z_image, tau=0.07, alpha=1.0):
    """Eq. 8, written out. Row i of `z_points` is a view of the batch's object `objects[i]`."""
    rows = torch.arange(len(z_points), device=z_points.device)
    text, image = (z_points @ z_text.T / tau).exp(), (z_points @ z_image.T / tau).exp()
    classification = -(text[rows, labels[objects]] / text.sum(1)).log()
    contrast = -(image[rows, objects] / image.sum(1)).log()
    return (classification + alpha * contrast).mean()
