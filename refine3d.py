"""ReFine3D: adapt a point-cloud/image/text model to a few labelled shapes, and keep what it knew.

Of three aligned encoders, only the last block of the point encoder is tuned. Each shape is seen in many augmented
views, and every view is pulled towards two frozen targets: the sentences that describe its class, and a picture of
the shape itself. At test time several views vote. Equation and table numbers are those of the paper, "Domain
Generalizable Adaptation of 3D Vision-Language Models via Regularized Fine-Tuning".

    python refine3d.py train --data demo

Shapes are written with one alphabet:

    B  objects in a batch      N  points in a cloud     G  patches in a cloud      W  width of a token
    S  objects in all (shots)  K  views of an object    M  points in a patch       D  width of an embedding
    C  classes                 V  views in a chunk      T  tokens, G + 1           R  renders of an object
"""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

# This file is also the package: the folders beside it are `refine3d.kernels` and so on.
__path__ = [str(Path(__file__).parent)]
sys.modules.setdefault("refine3d", sys.modules[__name__])

from refine3d.harness import cli, devices, settings
from refine3d.harness.backbones import weights as backbones
from refine3d.harness.data.task import Task
from refine3d.harness.devices import linear
from refine3d.harness.errors import UserError as UserError
from refine3d.harness.runs import inference
from refine3d.harness.runs import run as runs
from refine3d.kernels.augment import augment
from refine3d.kernels.fps import farthest_points
from refine3d.kernels.knn import group
from refine3d.renders.library import renders_of

if TYPE_CHECKING:
    from PIL.Image import Image


# ---------------------------------------------------------------------------------------------------------------------
# Table 1: the settings. Each field is also a flag, and each ablation is a field.


@dataclass(frozen=True, kw_only=True)
class Inference(settings.Source):
    """How a model classifies a cloud."""

    points: int = 1024  # N, points in a cloud
    prompts: str = "shipped"  # where each class's sentences come from: shipped, template, wordnet or a JSON file
    prompts_per_class: int = 7  # Q
    temperature: float = 0.07  # tau
    scale: float = 0.2  # a view is scaled by a factor within 1 ± this
    jitter: float = 0.01  # standard deviation of the noise on a view's points
    test_views: int = 5  # K_test, the cloud itself among them
    top: int = 3  # H, how many of the most confident views are kept
    aggregate: Literal["vote", "mean"] = "vote"  # how the kept views decide


@dataclass(frozen=True, kw_only=True)
class Config(Inference, settings.Experiment):
    """Tune a backbone on a few shots of each class, then test it."""

    recipe: Literal["paper"] = "paper"  # or plus, which has defaults and flags of its own: --recipe plus --help
    shots: int = 16  # labelled objects of each class
    seed: int = 1  # chooses the shots, their views and their order
    tune: Literal["last", "late", "middle", "early", "all"] = "last"  # which blocks are tuned (Table 12)
    lora_rank: int = 0  # tune low-rank updates to those blocks, not their weights (Table 18)
    lora_on: Literal["mlp", "attention", "both"] = "mlp"  # the layers that get such an update
    reestimate_bn: bool = False  # take the BatchNorm statistics from the shots, as Point-PRC does
    views: int = 16  # K; 0 trains on the clouds as they are
    views_once: bool = False  # draw the views once, so that the frozen layers run once and not every epoch
    renders: int = 1  # R, pictures of each object (Table 16)
    renderer: Literal["builtin", "blender"] = "builtin"  # what takes them
    alpha: float = 1.0  # weight of the image loss
    epochs: int = 20
    batch_size: int = 32  # B
    lr: float = 0.0025  # SGD's first learning rate, which falls to 0 along a cosine
    momentum: float = 0.99
    weight_decay: float = 1e-5

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay)


# ---------------------------------------------------------------------------------------------------------------------
# The point encoder f_P (Eq. 2): PointBERT, a transformer whose tokens are patches of the cloud.


class Linear(nn.Linear):
    """nn.Linear, through the fastest matrix product that the device has."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class PatchEncoder(nn.Module):
    """A small PointNet, which turns a patch of M points into one token."""

    def __init__(self, channels: int, hidden: int, width: int) -> None:
        super().__init__()
        self.fc1, self.bn1 = Linear(channels, hidden), nn.BatchNorm1d(hidden)
        self.fc2 = Linear(hidden, 2 * hidden)
        self.fc3, self.bn3 = Linear(4 * hidden, 4 * hidden), nn.BatchNorm1d(4 * hidden)
        self.fc4 = Linear(4 * hidden, 2 * hidden)
        self.out = Linear(2 * hidden, width)

    def forward(self, patches: Tensor) -> Tensor:
        """(B, G, M, channels) -> (B, G, W)"""
        B, G, M, _ = patches.shape
        # With f = fc2(h), fc3 sees [the patch's maximum of f, this point's f]. Being linear, it needs its first half
        # only once a patch, and its second half composes with fc2 into one smaller matrix.
        on_patch, on_point = self.fc3.weight.chunk(2, dim=1)
        on_h, bias = on_point @ self.fc2.weight, on_point @ self.fc2.bias + self.fc3.bias
        at_once = B * G if self.training else devices.chunk_size(patches.device, 2 * M * self.fc3.out_features)
        tokens = []
        for x in patches.flatten(0, 1).split(at_once):
            h = self.bn1(self.fc1(x).flatten(0, 1)).relu_().unflatten(0, (-1, M))
            h = linear(self.fc2(h).amax(1), on_patch, bias)[:, None] + linear(h, on_h)
            h = self.bn3(h.flatten(0, 1)).relu_().unflatten(0, (-1, M))
            tokens.append(self.fc4(h).amax(1))
        return self.out(torch.cat(tokens)).view(B, G, -1)


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.qkv, self.proj = Linear(width, 3 * width, bias=False), Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, 4 * width), Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, W) -> (B, T, W)"""
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)  # each (B, heads, T, 64)
        attended = F.scaled_dot_product_attention(q, k, v)  # softmax(q k^T / sqrt(64)) v
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class PointBERT(nn.Module):
    """Layer 0 is the patch encoder and layers 1 to L are the blocks.

    The forward pass can be cut before any layer. `below` the first tuned layer nothing needs a gradient, and what
    comes out can be kept or shared. `above` finishes the pass from there.
    """

    def __init__(
        self, channels: int, groups: int, group_size: int, hidden: int, width: int, depth: int, dim: int
    ) -> None:
        super().__init__()
        self.channels, self.groups, self.group_size, self.width = channels, groups, group_size, width
        self.patches = PatchEncoder(channels, hidden, width)
        self.position = nn.Sequential(Linear(3, 128), nn.GELU(), Linear(128, width))
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.cls_position = nn.Parameter(torch.zeros(1, 1, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.projection = Linear(2 * width, dim, bias=False)

    def forward(self, clouds: Tensor) -> Tensor:
        """(B, N, channels) -> z_P (B, D)"""
        return self.above(*self.below(clouds, 0), 0)

    @torch.no_grad()
    def below(self, clouds: Tensor, cut: int) -> tuple[Tensor, Tensor]:
        """What enters layer `cut`, and the patches' centres."""
        xyz = clouds[..., :3]
        centers = xyz.take_along_dim(farthest_points(xyz, self.groups)[..., None], dim=1)  # (B, G, 3), spread evenly
        patches = group(clouds[..., : self.channels], centers, self.group_size)  # (B, G, M, channels)
        chunks = zip(patches.split(self.at_once()), centers.split(self.at_once()), strict=True)
        return torch.cat([self.layers(*chunk, range(cut)) for chunk in chunks]), centers

    def above(self, x: Tensor, centers: Tensor, cut: int) -> Tensor:
        """The embedding z_P (B, D), of unit length, from what entered layer `cut`."""
        x = self.norm(self.layers(x, centers, range(cut, len(self.blocks) + 1)))  # (B, T, W)
        pooled = torch.cat([x[:, 0], x[:, 1:].amax(1)], dim=1)  # (B, 2W): the class token and the patches' maximum
        return F.normalize(self.projection(pooled).float(), dim=-1)

    def layers(self, x: Tensor, centers: Tensor, which: range) -> Tensor:
        position = torch.cat([self.cls_position.expand(len(x), 1, -1), self.position(centers)], dim=1)  # (B, T, W)
        for layer in which:
            if layer == 0:
                x = torch.cat([self.cls_token.expand(len(x), 1, -1), self.patches(x)], dim=1)  # (B, T, W)
            else:
                x = self.blocks[layer - 1](x + position)  # every block is given the positions anew
        return x

    def at_once(self) -> int:
        """How many clouds to take through the layers together."""
        return devices.chunk_size(self.cls_token.device, (self.groups + 1) * 4 * self.width)


def make_views(clouds: Tensor, numbers: Tensor, seed: int, config: Inference) -> Tensor:
    """One view of each cloud: turned about the up axis, scaled and jittered. View number 0 is the cloud itself.

    A view follows from the seed and its number alone, so it is the same in any batch and on any device.
    """
    views = augment(clouds, numbers, seed, config.scale, config.jitter)
    return torch.where(numbers[:, None, None] == 0, clouds, views)  # (V, N, channels)


# ---------------------------------------------------------------------------------------------------------------------
# The whole model: f_P, and the frozen text and image encoders f_T and f_I.


@dataclass
class Model:
    """Three encoders into one space. Every embedding has unit length, so a dot product is a cosine similarity."""

    encoder: PointBERT
    backbone: backbones.Backbone
    run: runs.Saved | None = None  # what tuned it
    head: "Head | None" = None  # only under `plus`

    @torch.no_grad()
    def encode_points(self, clouds: Tensor) -> Tensor:
        """(B, N, 3) or with colours (B, N, 6), y up, in the unit ball -> (B, D)"""
        clouds = inference.checked(clouds, self.backbone)
        return torch.cat([embed([self], chunk)[0] for chunk in clouds.split(512)])

    def encode_text(self, sentences: Sequence[str]) -> Tensor:
        return self.backbone.towers.encode_text(sentences)

    def encode_image(self, images: Sequence["Image"]) -> Tensor:
        return self.backbone.towers.encode_image(images)

    def encode_classes(self, prompts: Sequence[Sequence[str]]) -> Tensor:
        """Eq. 5: a class is the mean of its sentences, so that no one wording gets memorised. -> z_T (C, D)"""
        z = self.encode_text([sentence for sentences in prompts for sentence in sentences])
        means = [z_class.mean(0) for z_class in z.split([len(sentences) for sentences in prompts])]
        return F.normalize(torch.stack(means), dim=-1)


def load(source: str | Path | settings.Source = "ulip2", **options: Any) -> Model:
    """A backbone by its name or its checkpoint's path, or a tuned model by its run's folder.

    The options are the fields of `harness.settings.Source`, such as device="cpu".
    """
    backbone, run = runs.open_source(source, **options)
    encoder = PointBERT(**backbone.shape)
    backbone.fill(encoder, run.tuned if run else {})
    head = Head(run.classes, run.head.to(backbone.device)) if run and run.head is not None else None
    return Model(encoder.to(backbone.device).eval().requires_grad_(False), backbone, run, head)


@torch.no_grad()
def embed(models: Sequence[Model], clouds: Tensor) -> Tensor:
    """z_P under each of several tunings of one backbone, whose common layers run once. -> (models, B, D)"""
    first = models[0].encoder
    cut = min(model.run.first_layer(len(first.blocks)) if model.run else len(first.blocks) for model in models)
    with models[0].backbone.autocast():
        x, centers = first.below(clouds, cut)
        chunks = list(zip(x.split(first.at_once()), centers.split(first.at_once()), strict=True))
        return torch.stack([torch.cat([model.encoder.above(*chunk, cut) for chunk in chunks]) for model in models])


# ---------------------------------------------------------------------------------------------------------------------
# Training (Section 3.2).


def loss_per_view(
    z: Tensor, objects: Tensor, labels: Tensor, z_text: Tensor, z_image: Tensor, config: Config
) -> Tensor:
    """The summand of Eq. 8 for views z (V, D), where view v shows object `objects[v]` of the batch. -> (V,)

    labels (B,) and z_image (B, R, D) cover the whole batch. Both targets are frozen, so a view's loss does not depend
    on the other views, and a batch can go through in chunks without losing any negatives.
    """
    to_classes = z @ z_text.T / config.temperature  # (V, C)
    classification = F.cross_entropy(to_classes, labels[objects], reduction="none")  # Eq. 3
    to_images = [z @ images.T / config.temperature for images in z_image.unbind(1)]  # R of (V, B)
    contrast = [F.cross_entropy(logits, objects, reduction="none") for logits in to_images]  # Eq. 6
    return classification + config.alpha * torch.stack(contrast).mean(0)


def unfreeze(encoder: PointBERT, config: Config) -> int:
    """Mark theta_t, the parameters to tune (Eq. 2). Returns the first layer that has any."""
    L = len(encoder.blocks)  # with L = 12, these are Table 12's rows: blocks 12, 9-12, 3-7, 1-4 and everything
    spans = {"last": (L - 1, L), "late": (2 * L // 3, L), "middle": (L // 6, round(7 * L / 12)), "early": (0, L // 3)}
    start, stop = spans.get(config.tune, (0, L))
    blocks = encoder.blocks[start:stop]
    if config.lora_rank:
        add_lora(blocks, config)
    elif config.tune == "all":
        encoder.requires_grad_()
        return 0
    else:
        blocks.requires_grad_()
    return start + 1


class Views:
    """The K views of every shot, as they leave the frozen layers. View k of shot s has the index s * K + k."""

    def __init__(self, model: Model, clouds: Tensor, cut: int, config: Config) -> None:
        self.model, self.clouds, self.cut, self.config = model, clouds, cut, config
        self.K = max(config.views, 1)
        every = torch.arange(len(clouds) * self.K, device=clouds.device)
        chunks = (self.draw(indices, epoch=0) for indices in every.split(512))
        self.kept = devices.Stash(chunks, len(every)) if config.views_once or not config.views else None

    @torch.no_grad()
    def draw(self, indices: Tensor, epoch: int) -> tuple[Tensor, ...]:
        numbers = indices + 1 if self.config.views else 0 * indices
        views = make_views(self.clouds[indices // self.K], numbers, seed_of(self.config, epoch), self.config)
        with self.model.backbone.autocast():
            return self.model.encoder.below(views, self.cut)

    def of(self, shots: Tensor, epoch: int) -> tuple[Tensor, ...]:
        """The features (B * K, ...) and centres (B * K, G, 3) of these shots' views."""
        indices = (shots[:, None] * self.K + torch.arange(self.K, device=shots.device)).flatten()
        return self.kept[indices] if self.kept else self.draw(indices, epoch)


def seed_of(config: Config, epoch: int) -> int:
    """All of an epoch's randomness comes from this number, so a run that was killed resumes to the same result."""
    return config.seed * 1_000_003 + epoch + 1


def fine_tune(
    model: Model,
    clouds: Tensor,
    labels: Tensor,
    z_text: Tensor,
    z_image: Tensor,
    config: Config,
    log: runs.Log,
    penalty: Callable[..., Tensor] | None = None,
) -> None:
    """Tune the encoder in place on the shots: clouds (S, N, channels), labels (S,) and renders z_image (S, R, D)."""
    encoder, device = model.encoder, clouds.device
    if config.reestimate_bn:
        torch.optim.swa_utils.update_bn(clouds.split(4), encoder)
    cut = unfreeze(encoder, config)
    views = Views(model, clouds, cut, config)
    optimizer = config.optimizer([parameter for parameter in encoder.parameters() if parameter.requires_grad])
    at_once = max(1, encoder.at_once() // (len(encoder.blocks) + 1 - cut))

    for epoch in log.epochs(config.epochs, optimizer):
        order = torch.randperm(len(clouds), generator=torch.Generator().manual_seed(seed_of(config, epoch)))
        batches = order.to(device).split(config.batch_size)
        for step, batch in enumerate(batches):
            x, centers = views.of(batch, epoch)
            objects = torch.arange(len(x), device=device) // views.K  # (B * K,): whose view each one is
            total = torch.zeros((), device=device)
            for chunk in devices.slices(len(x), at_once):
                with model.backbone.autocast():
                    z = encoder.above(x[chunk], centers[chunk], cut)  # Eq. 2: (V, D)
                losses = loss_per_view(z, objects[chunk], labels[batch], z_text, z_image[batch], config)
                if penalty:  # not in the paper: see `plus` below
                    losses = losses + penalty(z, x[chunk], centers[chunk], cut)
                loss = losses.sum() / len(x)  # Eq. 4, 7 and 8: the mean over views and objects
                loss.backward()
                total += loss.detach()
            progress = (epoch + step / len(batches)) / config.epochs
            optimizer.param_groups[0]["lr"] = config.lr * (1 + math.cos(math.pi * progress)) / 2
            optimizer.step()
            optimizer.zero_grad()
            log.step(total)
    merge_lora(encoder.requires_grad_(False))


# ---------------------------------------------------------------------------------------------------------------------
# Test-time augmentation (end of Section 3.2).


def test_views(clouds: Tensor, config: Inference) -> Tensor:
    """(B, N, channels) -> (B * K, N, channels). All clouds get the same K draws, so none depends on its neighbours."""
    numbers = torch.arange(config.test_views, device=clouds.device).repeat(len(clouds))
    return make_views(clouds.repeat_interleave(config.test_views, dim=0), numbers, 0, config)


def embed_test_views(models: Sequence[Model], clouds: Tensor, config: Inference) -> Tensor:
    """(B, N, channels) -> (models, B, K, D)"""
    views = test_views(clouds.to(models[0].backbone.device), config)
    return embed(models, views).unflatten(1, (len(clouds), -1))


def decide(probabilities: Tensor, config: Inference) -> tuple[Tensor, Tensor]:
    """Each view's class probabilities (B, K, C) -> the class (B,), and the kept views' mean probabilities (B, C)."""
    surest = probabilities.amax(2).argsort(dim=1, descending=True, stable=True)[:, : config.top]  # (B, H)
    kept = probabilities.take_along_dim(surest[..., None], dim=1)  # (B, H, C), the most confident view first
    if config.aggregate == "mean":
        return kept.mean(1).argmax(1), kept.mean(1)
    votes = kept.argmax(2)  # (B, H)
    support = (votes[:, :, None] == votes[:, None, :]).sum(2)  # (B, H): how many views agree with each
    winner = support.argmax(1, keepdim=True)  # the first of equals, so a tie goes to the most confident view
    return votes.take_along_dim(winner, dim=1)[:, 0], kept.mean(1)


def class_probabilities(model: Model, z: Tensor, classes: Sequence[str], z_text: Tensor, config: Inference) -> Tensor:
    """Eq. 1's softmax: (..., D) -> (..., C)"""
    logits = z @ z_text.T / config.temperature
    return (model.head.rerank(logits, z, classes) if model.head else logits).softmax(-1)


def classify(
    model: Model, clouds: Tensor, classes: Sequence[str], z_text: Tensor, config: Inference
) -> tuple[Tensor, Tensor]:
    """The class of each cloud (B,), and its probabilities (B, C)."""
    z = embed_test_views([model], clouds, config)[0]
    return decide(class_probabilities(model, z, classes, z_text, config), config)


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation (Section 4.1).


def score(model: Model, task: Task, config: Inference, run: runs.Run) -> None:
    """Record what the model says of each test shape, with and without TTA, and what its backbone says zero-shot.

    Under base-to-new the task has two parts, and a shape competes only among the classes of its own part.
    """
    models = [model]
    if model.run:
        models.append(Model(copy.deepcopy(model.encoder), model.backbone))
        models[-1].encoder.load_state_dict(model.backbone.state)
    for part in task.parts:
        z_text = model.encode_classes(part.prompts)
        for clouds in part.batches(max(1, 512 // config.test_views)):
            z = embed_test_views(models, clouds, config)
            tuned = class_probabilities(models[0], z[0], part.classes, z_text, config)  # (B, K, C)
            untuned = class_probabilities(models[-1], z[-1], part.classes, z_text, config)
            run.record(part, decide(tuned, config)[0], tuned[:, 0].argmax(1), decide(untuned, config)[0])
        run.time_one_sample(classify, model, clouds[:1], part.classes, z_text, config)


# ---------------------------------------------------------------------------------------------------------------------
# The `plus` recipe, which is ours and not the paper's. Three ideas, each measured in docs/results.md.


@dataclass(frozen=True, kw_only=True)
class Plus(Config):
    """Tune a backbone by our own recipe, then test it."""

    recipe: Literal["plus"] = "plus"  # type: ignore[assignment]
    # 1. Stay close to the untuned encoder. That replaces the renders, and allows a short schedule with Adam.
    distill: float = 5.0  # weight of the cosine distance to the untuned encoder's embedding of the same view
    alpha: float = 0.0  # weight of the image loss
    views_once: bool = True  # draw the views once, so that the frozen layers run once and not every epoch
    epochs: int = 6
    batch_size: int = 8
    lr: float = 0.001  # Adam's first learning rate
    momentum: float = 0.9
    # 2. Let the shots describe their classes too, and not only the sentences.
    head: float = 0.35  # weight of the Gaussian head when there are many shots; 0 turns it off
    # 3. Average over more views. A vote throws away how sure each one is.
    test_views: int = 10  # views of a test shape, the cloud itself among them
    top: int = 1024  # how many of the most confident views are kept; by default all
    aggregate: Literal["vote", "mean"] = "mean"  # how the kept views decide

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, self.lr, (self.momentum, 0.999), weight_decay=self.weight_decay)


def distillation(model: Model, config: Plus) -> Callable[..., Tensor]:
    """A penalty for `fine_tune`: how far each view's embedding z (V, D) has moved since this call."""
    untuned = copy.deepcopy(model.encoder)

    def penalty(z: Tensor, *below: Any) -> Tensor:
        with model.backbone.autocast():
            z_untuned = untuned.above(*below)
        return config.distill * (1 - (z * z_untuned).sum(1))

    return penalty


@dataclass
class Head:
    """Each class as a Gaussian around its shots. All share one covariance, so the log-likelihood is linear in z."""

    classes: list[str]  # the first C are those that had shots
    weight: Tensor  # (C, D + 1), with the bias last

    @staticmethod
    def fit(model: Model, clouds: Tensor, labels: Tensor, classes: list[str], config: Plus) -> "Head":
        z = torch.cat([embed_test_views([model], some, config)[0] for some in clouds.split(32)]).cpu()  # (S, K, D)
        members = F.one_hot(labels.cpu(), len(classes)).float()  # (S, C)
        means = F.normalize(members, p=1, dim=0).T @ z.mean(1)  # (C, D)
        spread = (z - (members @ means)[:, None]).flatten(0, 1)
        covariance = spread.T @ spread / len(spread)  # (D, D), from few shots, so it is shrunk towards a ball
        covariance += (covariance.diagonal().mean() / 2 + 1e-6) * torch.eye(len(covariance))
        weight = torch.linalg.solve(covariance, means.T).T
        bias = -(weight * means).sum(1, keepdim=True) / 2
        shots = len(clouds) / len(classes)
        trust = config.head * (shots - 1) / (shots + 15)  # one shot says nothing of how a class varies
        return Head(classes, trust * torch.cat([weight, bias], dim=1).to(clouds.device))

    def rerank(self, logits: Tensor, z: Tensor, classes: Sequence[str]) -> Tensor:
        """Reorder the classes that had shots. Their best logit stays, so a new name competes as it did before."""
        rows = {name: row for row, name in enumerate(self.classes[: len(self.weight)])}
        if known := [c for c, name in enumerate(classes) if name in rows]:
            both = logits[..., known] + F.pad(z, (0, 1), value=1) @ self.weight[[rows[classes[c]] for c in known]].T
            logits[..., known] = both - both.amax(-1, keepdim=True) + logits[..., known].amax(-1, keepdim=True)
        return logits


# ---------------------------------------------------------------------------------------------------------------------
# LoRA, the baseline of Table 18.


class LoRA(nn.Module):
    """Turns a frozen weight into weight + up @ down. The update has a low rank, and starts at zero."""

    def __init__(self, weight: Tensor, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        rows, columns = weight.shape
        self.down = nn.Parameter((torch.randn(rank, columns, generator=generator) / columns**0.5).to(weight.device))
        self.up = nn.Parameter(weight.new_zeros(rows, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def add_lora(blocks: nn.Module, config: Config) -> None:
    names = {"attention": ("qkv", "proj"), "mlp": ("fc1", "fc2"), "both": ("qkv", "proj", "fc1", "fc2")}
    generator = torch.Generator().manual_seed(config.seed)
    for name, layer in list(blocks.named_modules()):
        if name.endswith(names[config.lora_on]):
            parametrize.register_parametrization(layer, "weight", LoRA(layer.weight, config.lora_rank, generator))


def merge_lora(encoder: nn.Module) -> None:
    for layer in filter(parametrize.is_parametrized, list(encoder.modules())):
        parametrize.remove_parametrizations(layer, "weight")


# ---------------------------------------------------------------------------------------------------------------------
# The commands.


def train(config: Config) -> runs.Results:
    """Tune a backbone on a few shots of each class, then test it."""
    task = Task(config)
    model = load(config)
    with runs.Run(config, task, model.backbone) as run:
        if not run.finished:
            clouds, labels = task.shots.clouds.to(model.backbone.device), task.shots.labels.to(model.backbone.device)
            z_text = model.encode_classes(task.prompts)[: len(task.shots.classes)]
            z_image = z_text.new_zeros(len(clouds), 1, z_text.shape[1])
            if config.alpha:
                pictures = renders_of(clouds, config.renders, config.renderer)
                z_image = model.encode_image(pictures).unflatten(0, (len(clouds), -1))
            with run.training() as log:
                if isinstance(config, Plus):
                    fine_tune(model, clouds, labels, z_text, z_image, config, log, distillation(model, config))
                    model.head = Head.fit(model, clouds, labels, task.shots.classes, config)
                else:
                    fine_tune(model, clouds, labels, z_text, z_image, config, log)
            model.run = run.keep(model.encoder.state_dict(), model.head.weight if model.head else None)
            score(model, task, config, run)
    return run.results


@dataclass(frozen=True, kw_only=True)
class Evaluation(Inference, settings.Experiment, settings.SavedModel):
    """Test a tuned run or a backbone on any data."""


def evaluate(config: Evaluation) -> runs.Results:
    model = load(config)
    task = Task(config, model.run)
    with runs.Run(config, task, model.backbone, model.run) as run:
        if not run.finished:
            score(model, task, config, run)
    return run.results


@dataclass(frozen=True, kw_only=True)
class Prediction(Inference, settings.Labelling):
    """Name the object in each file."""


def predict(config: Prediction) -> None:
    model = load(config)
    classes, prompts = inference.classes_and_prompts(config, model.run)
    z_text = model.encode_classes(prompts)
    inference.label_files(config, classes, lambda clouds: classify(model, clouds, classes, z_text, config))


def embed_files(config: settings.Embedding) -> None:
    inference.embed_files(config, load(config).encode_points)


def main(argv: Sequence[str] | None = None) -> None:
    commands = {
        "train": cli.Command(train, {"paper": Config, "plus": Plus}),
        "eval": cli.Command(evaluate, {"": Evaluation}),
        "predict": cli.Command(predict, {"": Prediction}),
        "embed": cli.Command(embed_files, {"": settings.Embedding}),
    }
    cli.main(commands, argv)


if __name__ == "__main__":
    main()
