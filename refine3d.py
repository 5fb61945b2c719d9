"""ReFine3D: adapt a point-cloud/image/text model to a few labelled shapes, and keep what it knew.

Of three aligned encoders, only the last block of the point encoder is tuned. Each shape is seen in many augmented
views, and every view is pulled towards two frozen targets: the sentences that describe its class, and a picture of
the shape itself. At test time several views vote. Equation and table numbers are those of the paper, "Domain
Generalizable Adaptation of 3D Vision-Language Models via Regularized Fine-Tuning" (Paul, Patterson and Bouguila).

    python refine3d.py train --data demo

Shapes are written with one alphabet:

    B  objects in a batch      N  points in a cloud     G  patches in a cloud      W  width of a token
    S  objects in all (shots)  K  views of an object    M  points in a patch       D  width of an embedding
    C  classes                 V  views of any objects  T  tokens, G + 1           R  renders of an object
"""

import copy
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

# This file is also the package, so the folders beside it are `refine3d.kernels` and so on. See docs/extending.md.
__path__ = [str(Path(__file__).parent)]
sys.modules.setdefault("refine3d", sys.modules[__name__])

from refine3d.harness import cli, devices, runs, settings
from refine3d.harness.backbones import Backbone
from refine3d.harness.data.task import Objects, Part, Task
from refine3d.harness.errors import UserError as UserError
from refine3d.harness.replay import replayed
from refine3d.harness.runs import inference, output
from refine3d.kernels import pointnet
from refine3d.kernels.augment import augment
from refine3d.kernels.fps import farthest_points
from refine3d.kernels.knn import group
from refine3d.renders import library

if TYPE_CHECKING:
    from PIL.Image import Image


# ---------------------------------------------------------------------------------------------------------------------
# Table 1: the settings. Each field is also a flag, and each ablation is a field. The classes from `settings` add only
# where things are and how files are read: --backbone, --device, --out, --up and the like.


@dataclass(frozen=True, kw_only=True)
class Inference(settings.Naming):
    """How a model classifies a cloud."""

    points: int = 1024  # N, points in a cloud; 10,000 for ulip2-rgb
    prompts: str = "shipped"  # where each class's sentences come from: shipped, template, wordnet or a JSON file
    prompts_per_class: int = 7  # Q, the most sentences that describe a class
    temperature: float = 0.07  # tau, which divides every cosine before a softmax
    scale: float = 0.2  # a view is scaled by a factor within 1 ± this
    jitter: float = 0.01  # standard deviation of the noise on a view's points
    test_views: int = 5  # K_test, the cloud itself among them
    top: int = 3  # H, how many of the most confident views are kept
    aggregate: Literal["vote", "mean"] = "vote"  # how the kept views decide


@dataclass(frozen=True, kw_only=True)
class Config(Inference, settings.Training):
    """Tune a backbone on a few shots of each class, then test it."""

    data: str  # demo, modelnet40, shapenet, sonn_pb, sonn_bg, sonn_only, ... or your own folder of class folders
    recipe: Literal["paper"] = "paper"  # your own folder defaults to another recipe: see --recipe plus --help
    shots: int = 16  # labelled objects of each class
    seed: int = 1  # chooses the shots, their views and their order; --seeds 1 2 3 gives a mean and its spread
    tune: Literal["last", "late", "middle", "early", "all"] = "last"  # which blocks are tuned (Table 12)
    lora_rank: int = 0  # tune low-rank updates to those blocks, not their weights (Table 18)
    lora_on: Literal["mlp", "attention", "both"] = "mlp"  # the layers that get such an update
    reestimate_bn: bool = False  # take the BatchNorm statistics from the shots, as Point-PRC does
    views: int = 16  # K, views of each shot; 0 trains on the clouds as they are
    views_once: bool = False  # draw the views once, so that the frozen layers run once and not every epoch
    renders: int = 1  # R, pictures of each object (Table 16)
    renderer: Literal["builtin", "blender"] = "builtin"  # what takes them
    alpha: float = 1.0  # weight of the image loss
    epochs: int = 20  # passes over the shots
    batch_size: int = 32  # B, objects in a step, each with all its views
    lr: float = 0.0025  # SGD's first learning rate, which falls to 0 along a cosine
    momentum: float = 0.99  # SGD's
    weight_decay: float = 1e-5  # on the tuned weights

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay)

    def extra_loss(self, z: Tensor, batch: "Batch") -> Tensor | float:
        """The place for a loss of your own, on all views of the batch, z (B, K, D). The paper has none."""
        return 0.0


# ---------------------------------------------------------------------------------------------------------------------
# The point encoder f_P (Eq. 2): PointBERT, a transformer whose tokens are patches of the cloud.

Features = tuple[Tensor, ...]  # what passes from an encoder's frozen part to its tuned part; one row for each cloud


class Encoder(nn.Module):
    """All that the method asks of a point encoder: a stack of blocks, and a forward pass that can pause in it."""

    blocks: nn.ModuleList
    widest: int  # values in one cloud's largest activation, which says how many clouds to take at once

    def forward(self, clouds: Tensor) -> Tensor:
        return self.above(self.below(clouds, 0), 0)

    def below(self, clouds: Tensor, frozen: int) -> Features:
        """From clouds (B, N, xyz and perhaps rgb) through everything up to the end of `blocks[:frozen]`."""
        raise NotImplementedError

    def above(self, features: Features, frozen: int) -> Tensor:
        """From there through `blocks[frozen:]` to the embedding z_P (B, D), of unit length."""
        raise NotImplementedError


class PatchEncoder(nn.Module):
    """A small PointNet, which turns a patch of M points into one token."""

    def __init__(self, channels: int, hidden: int, width: int) -> None:
        super().__init__()
        self.fc1, self.bn1 = nn.Linear(channels, hidden), nn.BatchNorm1d(hidden)
        self.fc2 = nn.Linear(hidden, 2 * hidden)
        self.fc3, self.bn3 = nn.Linear(4 * hidden, 4 * hidden), nn.BatchNorm1d(4 * hidden)
        self.fc4 = nn.Linear(4 * hidden, 2 * hidden)
        self.out = nn.Linear(2 * hidden, width)

    def plain(self, patches: Tensor) -> Tensor:
        """(patches, M, channels) -> (patches, 2 * hidden)"""
        points = patches.flatten(0, 1)
        f = self.fc2(self.bn1(self.fc1(points)).relu()).unflatten(0, patches.shape[:2])  # each point on its own
        f = torch.cat([f.amax(1, keepdim=True).expand_as(f), f], dim=2).flatten(0, 1)  # beside its patch's maximum
        return self.fc4(self.bn3(self.fc3(f)).relu()).unflatten(0, patches.shape[:2]).amax(1)

    def forward(self, patches: Tensor) -> Tensor:
        """(B, G, M, channels) -> (B, G, W). While it is frozen, a kernel gets the same result with half the work."""
        if self.training or self.fc1.weight.requires_grad or patches.requires_grad:
            pooled = self.plain(patches.flatten(0, 1))
        else:
            pooled = pointnet.frozen(patches.flatten(0, 1), self.fc1, self.bn1, self.fc2, self.fc3, self.bn3, self.fc4)
        return self.out(pooled).unflatten(0, patches.shape[:2])


class Block(nn.Module):
    """A pre-norm transformer block."""

    HEAD_WIDTH = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, W) -> (B, T, W)"""
        x = x + self.attention(self.norm1(x))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))

    def attention(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(2, (-1, self.HEAD_WIDTH)).transpose(1, 2)  # (B, 3 * heads, T, HEAD_WIDTH)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, dim=1))  # softmax(q k^T / sqrt(HEAD_WIDTH)) v
        return self.proj(attended.transpose(1, 2).flatten(2))  # the heads side by side again: (B, T, W)


class PointBERT(Encoder):
    def __init__(
        self, channels: int, groups: int, group_size: int, hidden: int, width: int, depth: int, dim: int
    ) -> None:
        super().__init__()
        self.channels, self.groups, self.group_size = channels, groups, group_size
        self.widest = (groups + 1) * 4 * width
        self.patches = PatchEncoder(channels, hidden, width)
        self.position = nn.Sequential(nn.Linear(3, 128), nn.GELU(), nn.Linear(128, width))
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.cls_position = nn.Parameter(torch.zeros(1, 1, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.projection = nn.Linear(2 * width, dim, bias=False)

    def below(self, clouds: Tensor, frozen: int) -> Features:
        xyz = clouds[..., :3]
        centers = xyz.gather(1, farthest_points(xyz, self.groups)[..., None].expand(-1, -1, 3))  # (B, G, 3), spread out
        patches = group(clouds[..., : self.channels], centers, self.group_size)  # (B, G, M, channels)
        x = torch.cat([self.cls_token.expand(clouds.shape[0], 1, -1), self.patches(patches)], dim=1)  # (B, T, W)
        return self.through(self.blocks[:frozen], x, centers), centers

    def above(self, features: Features, frozen: int) -> Tensor:
        x = self.norm(self.through(self.blocks[frozen:], *features))  # (B, T, W)
        pooled = torch.cat([x[:, 0], x[:, 1:].amax(1)], dim=1)  # (B, 2W): the class token and the patches' maximum
        return F.normalize(self.projection(pooled).float(), dim=-1)

    def through(self, blocks: Iterable[nn.Module], x: Tensor, centers: Tensor) -> Tensor:
        position = torch.cat([self.cls_position.expand(x.shape[0], 1, -1), self.position(centers)], dim=1)  # (B, T, W)
        for block in blocks:
            x = block(x + position)  # every block is given the positions anew
        return x


ENCODERS: dict[str, type[Encoder]] = {"PointBERT": PointBERT}


def make_views(clouds: Tensor, numbers: Tensor, seed: int, config: Inference) -> Tensor:
    """One view of each cloud: turned about the up axis, scaled and jittered. View number 0 is the cloud itself.

    A view follows from the seed and its number alone, so it is the same in any batch and on any device.
    """
    views = augment(clouds, numbers, seed, config.scale, config.jitter)
    return torch.where(numbers[:, None, None] == 0, clouds, views)  # (V, N, channels)


# ---------------------------------------------------------------------------------------------------------------------
# The whole model: f_P, and the frozen text and image encoders f_T and f_I.


class Classes(NamedTuple):
    names: list[str]
    z_text: Tensor  # (C, D)


@dataclass(eq=False)
class Model:
    """Three encoders into one space. Every embedding has unit length, so a dot product is a cosine similarity."""

    encoder: Encoder
    backbone: Backbone
    frozen: int | None  # how many blocks, and all before them, are still the backbone's; None if nothing is
    run: runs.Saved | None = None  # the folder that it came from
    taught: Sequence[str] = ()  # the classes that it was tuned on
    extras: dict[str, Tensor] = field(default_factory=dict)  # whatever else it has learned

    @torch.no_grad()
    def encode_points(self, clouds: Tensor) -> Tensor:
        """(B, N, 3) or with colours (B, N, 6), y up -> (B, D). A cloud that is not in the unit ball is put there."""
        clouds = inference.checked(clouds, self.backbone.device)
        return torch.cat([embed([self], some)[0] for some in clouds.split(512)])

    def encode_text(self, sentences: Sequence[str]) -> Tensor:
        return self.backbone.towers.encode_text(sentences)

    def encode_image(self, images: Sequence["Image"]) -> Tensor:
        return self.backbone.towers.encode_image(images)

    def encode_classes(self, prompts: Sequence[Sequence[str]]) -> Tensor:
        """Eq. 5: a class is the mean of its sentences, so that no one wording gets memorised. -> z_T (C, D)"""
        z = self.encode_text([sentence for sentences in prompts for sentence in sentences])
        means = [z_class.mean(0) for z_class in z.split([len(sentences) for sentences in prompts])]
        return F.normalize(torch.stack(means), dim=-1)

    def predict(self, shapes: Sequence[Any], **flags: Any) -> list[dict[str, Any]]:
        """Name the object in each file or raw array. The keywords are the flags of the command, such as classes."""
        defaults = self.run.defaults(Prediction) if self.run else {"points": self.backbone.points}
        config = Prediction(files=(), **flags).with_defaults(**defaults)
        return [each.record for each in predictions(self, inference.Reader(shapes, config, self.run), config)]

    @cached_property
    def untuned(self) -> "Model":
        encoder = self.backbone.build(ENCODERS)
        return Model(encoder, self.backbone, len(encoder.blocks))

    # The encoder's two halves, in the backbone's precision and in chunks that suit its device.

    @torch.no_grad()
    def below(self, clouds: Tensor, frozen: int | None) -> Features:
        if frozen is None:
            return (clouds,)
        return self.backbone.engine.map(lambda some: self.encoder.below(some[0], frozen), (clouds,), self.encoder)

    def above(self, features: Features, frozen: int | None) -> Tensor:
        def finish(some: Features) -> Features:
            return (self.encoder(*some) if frozen is None else self.encoder.above(some, frozen),)

        return self.backbone.engine.map(finish, features, self.encoder)[0]

    # What a recipe may do its own way.

    def finish(self, shots: "Shots", config: Any) -> None:
        """Learn what is left to learn once the encoder is tuned."""

    def logits(self, z: Tensor, objects: Objects, classes: Classes, config: Inference) -> Tensor:
        """(B, K, D) -> (B, K, C)"""
        return z @ classes.z_text.T / config.temperature

    def look(self, others: Sequence["Model"], objects: Objects, classes: Classes, config: Inference) -> Tensor:
        """What this model and the others make of each test view. -> (models, B, K, C)"""
        return class_probabilities([self, *others], objects, range(config.test_views), classes, config)


@torch.no_grad()
@replayed
def embed(models: Sequence[Model], clouds: Tensor) -> Tensor:
    """z_P under a tuned model, and under others that share its frozen layers, which run once. -> (models, B, D)"""
    features = models[0].below(clouds, models[0].frozen)
    return torch.stack([model.above(features, models[0].frozen) for model in models])


# ---------------------------------------------------------------------------------------------------------------------
# Training (Section 3.2).


class Shots(NamedTuple):
    objects: Objects  # their clouds (S, N, channels)
    labels: Tensor  # (S,)
    classes: Classes
    z_image: Tensor  # (S, R, D): their renders


class Batch(NamedTuple):
    model: Model
    features: Features  # B * K views, as they leave the frozen layers
    labels: Tensor  # (B,)
    z_text: Tensor  # (C, D)
    z_image: Tensor  # (B, R, D)


def loss_per_view(z: Tensor, batch: Batch, config: Config) -> Tensor:
    """Each view must find its class among the sentences, and its own object among the renders. (B, K, D) -> (B, K)"""
    objects = torch.arange(len(z), device=z.device)
    to_classes = (z @ batch.z_text.T / config.temperature).log_softmax(2)  # (B, K, C)
    to_images = (torch.einsum("bkd,jrd->bkjr", z, batch.z_image) / config.temperature).log_softmax(2)  # (B, K, B, R)
    classification = -to_classes[objects, :, batch.labels]  # Eq. 3
    contrast = -to_images[objects, :, objects].mean(2)  # Eq. 6
    return classification + config.alpha * contrast


def step(batch: Batch, optimizer: torch.optim.Optimizer, config: Config) -> Tensor:
    z = batch.model.above(batch.features, batch.model.frozen).unflatten(0, (len(batch.labels), -1))  # Eq. 2: (B, K, D)
    loss = loss_per_view(z, batch, config).mean()  # Eq. 8; the mean over objects and views is Eq. 4 and 7
    loss = loss + config.extra_loss(z, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def fine_tune(model: Model, shots: Shots, config: Config, journal: runs.Journal) -> None:
    """Tune the model's encoder in place."""
    clouds = shots.objects.clouds
    model.frozen = unfreeze(model.encoder, config)
    if config.reestimate_bn:
        torch.optim.swa_utils.update_bn(clouds.split(4), model.encoder)
    views = Views(model, clouds, config)
    optimizer = config.optimizer([parameter for parameter in model.encoder.parameters() if parameter.requires_grad])
    rates = [parameters["lr"] for parameters in optimizer.param_groups]

    for epoch in range(journal.resume(optimizer, config.epochs), config.epochs):
        order = torch.randperm(len(clouds), generator=torch.Generator().manual_seed(seed_of(config, epoch)))
        batches, losses = order.to(clouds.device).split(config.batch_size), []
        for done, rows in enumerate(batches):
            progress = (epoch + done / len(batches)) / config.epochs
            for parameters, rate in zip(optimizer.param_groups, rates, strict=True):
                parameters["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2
            batch = Batch(model, views.of(rows, epoch), shots.labels[rows], shots.classes.z_text, shots.z_image[rows])
            losses.append(step(batch, optimizer, config))
        journal.save(optimizer, epoch + 1, losses)

    merge_lora(model.encoder.requires_grad_(False))
    if config.reestimate_bn:
        model.frozen = None  # the statistics are no longer the backbone's


def unfreeze(encoder: Encoder, config: Config) -> int | None:
    """Mark theta_t, the parameters to tune (Eq. 2). Returns how many blocks stay frozen below them."""
    L = len(encoder.blocks)  # with L = 12, these are Table 12's rows: blocks 12, 9-12, 3-7, 1-4 and everything
    spans = {"last": (L - 1, L), "late": (2 * L // 3, L), "middle": (L // 6, round(7 * L / 12)), "early": (0, L // 3)}
    start, stop = spans.get(config.tune, (0, L))
    if config.lora_rank:
        add_lora(encoder.blocks[start:stop], config)
    elif config.tune == "all":
        encoder.requires_grad_()
        return None
    else:
        encoder.blocks[start:stop].requires_grad_()
    return start


class Views:
    """The K views of every shot, as they leave the frozen layers: drawn anew in each epoch, or once and kept."""

    def __init__(self, model: Model, clouds: Tensor, config: Config) -> None:
        self.model, self.clouds, self.config = model, clouds, config
        if config.views:
            self.numbers = 1 + torch.arange(len(clouds) * config.views, device=clouds.device).view(len(clouds), -1)
        else:  # only view number 0, the cloud itself
            self.numbers = torch.zeros(len(clouds), 1, dtype=torch.int64, device=clouds.device)
        batches = torch.arange(len(clouds), device=clouds.device).split(config.batch_size)
        once = config.views_once or not config.views
        self.kept = devices.Stash((self.draw(rows, 0) for rows in batches), self.numbers.shape) if once else None

    def draw(self, rows: Tensor, epoch: int) -> Features:
        clouds = self.clouds[rows].repeat_interleave(self.numbers.shape[1], dim=0)  # (B * K, N, channels)
        views = make_views(clouds, self.numbers[rows].flatten(), seed_of(self.config, epoch), self.config)
        return self.model.below(views, self.model.frozen)

    def of(self, rows: Tensor, epoch: int) -> Features:
        return self.kept[rows] if self.kept else self.draw(rows, epoch)


def seed_of(config: Config, epoch: int) -> int:
    """All of an epoch's randomness comes from this number, so a run that was killed resumes to the same result."""
    return config.seed * 1_000_003 + epoch + 1


# ---------------------------------------------------------------------------------------------------------------------
# Test-time augmentation (end of Section 3.2).


def test_views(clouds: Tensor, numbers: range, config: Inference) -> Iterator[Tensor]:
    """These K views of each cloud, a batch at a time. All clouds get the same draws, so none depends on the others."""
    each = torch.arange(len(clouds) * len(numbers), device=clouds.device)
    for some in each.split(devices.views_at_once(clouds)):
        yield make_views(clouds[some // len(numbers)], numbers.start + some % len(numbers), 0, config)


def embed_test_views(models: Sequence[Model], objects: Objects, numbers: range, config: Inference) -> Tensor:
    """-> (models, B, K, D)"""
    z = [objects.z[:, :, None]] if objects.z is not None and 0 in numbers else []  # view 0 may be known already
    if numbers := numbers[len(z) :]:
        each = [embed(models, views) for views in test_views(objects.clouds, numbers, config)]
        z.append(torch.cat(each, dim=1).unflatten(1, (-1, len(numbers))))
    return torch.cat(z, dim=2)


def class_probabilities(
    models: Sequence[Model], objects: Objects, numbers: range, classes: Classes, config: Inference
) -> Tensor:
    """Eq. 1's softmax, for each model and each view. -> (models, B, K, C)"""
    z = embed_test_views(models, objects, numbers, config)
    logits = [model.logits(z[m], objects, classes, config) for m, model in enumerate(models)]
    return torch.stack(logits).softmax(-1)


def decide(probabilities: Tensor, config: Inference) -> Tensor:
    """The views' probabilities (B, K, C) -> the object's (B, C). Its class is the most probable one."""
    surest = probabilities.amax(2).argsort(dim=1, descending=True, stable=True)[:, : config.top]  # (B, H)
    kept = probabilities.take_along_dim(surest[..., None], dim=1)  # (B, H, C), the most confident view first
    if config.aggregate == "mean":
        return kept.mean(1)
    votes = kept.argmax(2)  # (B, H)
    support = (votes[:, :, None] == votes[:, None, :]).sum(2)  # (B, H): how many views agree with each
    winner = votes.take_along_dim(support.argmax(1, keepdim=True), dim=1)  # a tie goes to the most confident view
    majority = (votes == winner)[..., None]
    return (kept * majority).sum(1) / majority.sum(1)  # the mean of the views that voted for the winner


def classify(model: Model, objects: Objects, classes: Classes, config: Inference) -> Tensor:
    """-> (B, C)"""
    return decide(model.look([], objects, classes, config)[0], config)


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation (Section 4.1).


def score(model: Model, parts: Sequence[Part], config: Inference, run: runs.Run) -> None:
    """Record what the model says of each test shape, with and without TTA, and what its backbone says zero-shot.

    Under base-to-new there are two parts, and a shape competes only among the classes of its own part.
    """
    others = [model.untuned] if run.has_tuning else []
    for part in parts:
        classes = Classes(part.classes, model.encode_classes(part.prompts))
        for objects in part.batches(max(1, 2560 // config.test_views), model.backbone.device):
            seen = model.look(others, objects, classes, config)  # (models, B, K, C)
            run.record(part, decide(seen[0], config), without_tta=seen[0, :, 0], zero_shot=decide(seen[-1], config))
        run.time_one_sample(classify, model, objects.rows(slice(1)), classes, config)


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
# The `plus` recipe, which is ours and not the paper's. Three ideas; docs/results.md has its figures.


@dataclass(frozen=True, kw_only=True)
class Plus(Config):
    """Tune a backbone by our own recipe, then test it."""

    recipe: Literal["plus"] = "plus"  # type: ignore[assignment]
    """the default for your own folder; for the published one, see --recipe paper --help"""
    # 1. Stay close to the untuned encoder. That replaces the renders, and allows a short schedule with Adam.
    distill: float = 5.0  # weight of the cosine distance to the untuned encoder's embedding of the same view
    alpha: float = 0.0  # weight of the image loss
    views_once: bool = True  # draw the views once, so that the frozen layers run once and not every epoch
    epochs: int = 6  # passes over the shots
    batch_size: int = 8  # B, objects in a step, each with all its views
    lr: float = 0.001  # Adam's first learning rate
    momentum: float = 0.9  # Adam's beta 1
    # 2. Let the shots describe their classes too, and not only the sentences.
    head: float = 0.35  # weight of the Gaussian head for a class with many shots; 0 turns it off
    use_size: bool = False  # all files are in the same real unit, so the head may use each object's size
    # 3. Average the views, since a vote throws away how sure each one is, and stop when the answer is clear.
    test_views: int = 10  # the most views of a test shape, the cloud itself among them
    top: int = 1024  # how many of the most confident views are kept; by default all
    aggregate: Literal["vote", "mean"] = "mean"  # how the kept views decide
    sure: float = 2.5  # no more views once the best class is this many times as probable as the next; 0 takes them all

    @property
    def sized(self) -> bool:
        return self.use_size

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, self.lr, (self.momentum, 0.999), weight_decay=self.weight_decay)

    def extra_loss(self, z: Tensor, batch: Batch) -> Tensor:
        z_untuned = batch.model.untuned.above(batch.features, batch.model.frozen).view_as(z)
        return self.distill * (1 - (z * z_untuned).sum(2)).mean()


def gaussians(x: Tensor, members: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """Each class as a Gaussian around its shots x (S, K, D); members (S, C) says whose they are.

    All share one covariance, so their log-likelihoods are linear in x. Returns those maps (C, D + 1), with the bias
    last, and the lead that a typical class has over its nearest rival.
    """
    means = F.normalize(members, p=1, dim=0).T @ x.mean(1)  # (C, D)
    spread = (x - (members @ means)[:, None]).flatten(0, 1)
    covariance = spread.T @ spread / len(spread)  # (D, D), from few shots, so it is shrunk towards a ball
    covariance += (covariance.diagonal().mean() / 2 + floor) * torch.eye(len(covariance))
    weight = torch.linalg.solve(covariance, means.T).T
    bias = -(weight * means).sum(1) / 2
    at_means = means @ weight.T + bias  # (C, C)
    leads = (at_means.diagonal()[:, None] - at_means).fill_diagonal_(math.inf)
    return torch.column_stack([weight, bias]), leads.amin(1).median().clamp(min=1)


class PlusModel(Model):
    def finish(self, shots: Shots, config: Plus) -> None:
        """Fit the head to the classes that had shots."""
        z = embed_test_views([self], shots.objects, range(config.test_views), config)[0].cpu()  # (S, K, D)
        classes, labels, counts = shots.labels.cpu().unique(return_inverse=True, return_counts=True)
        members = F.one_hot(labels).float()  # (S, C)
        trust = config.head * (counts - 1) / (counts + 15)  # one shot says nothing of how a class varies
        likelihood, lead = gaussians(z, members, floor=1e-6)
        head = {"head": likelihood * 10 / lead, "head.trust": trust}  # as fitted, it would be far too sure of itself
        if config.use_size:
            head["head.size"] = gaussians(shots.objects.sizes.cpu()[:, None], members, floor=0.01)[0]
        self.extras = {name: tensor.to(self.backbone.device) for name, tensor in head.items()}
        self.extras |= {"head.classes": classes, "head.sure": torch.tensor(config.sure)}

    def logits(self, z: Tensor, objects: Objects, classes: Classes, config: Inference) -> Tensor:
        """The head reorders the classes that had shots. Their best logit stays, so a new name competes as before."""
        logits, head = super().logits(z, objects, classes, config), self.extras
        row_of = {self.taught[c]: row for row, c in enumerate(head["head.classes"].tolist())}
        if known := [c for c, name in enumerate(classes.names) if name in row_of]:
            rows = [row_of[classes.names[c]] for c in known]
            likelihood = F.pad(z, (0, 1), value=1) @ head["head"][rows].T  # (B, K, known)
            if "head.size" in head:  # a benchmark's shapes have no size, and get no opinion
                likelihood += (F.pad(objects.sizes, (0, 1), value=1) @ head["head.size"][rows].T).nan_to_num()[:, None]
            both = logits[..., known] + head["head.trust"][rows] * (likelihood - likelihood.amax(2, keepdim=True))
            logits[..., known] = both - both.amax(2, keepdim=True) + logits[..., known].amax(2, keepdim=True)
        return logits

    def look(self, others: Sequence[Model], objects: Objects, classes: Classes, config: Inference) -> Tensor:
        """One view after another. Once this model is sure of an object, the mean so far stands in for the rest."""
        if not (sure := float(self.extras["head.sure"])) or config.aggregate == "vote":
            return super().look(others, objects, classes, config)
        seen = class_probabilities([self, *others], objects, range(1), classes, config)  # (models, B, 1, C)
        for k in range(1, config.test_views):
            view = seen.mean(2, keepdim=True)
            best, next_best = view[0, :, 0].topk(2).values.unbind(1)
            if len(rows := (best < sure * next_best).nonzero()[:, 0]):
                unsure = objects.rows(rows)
                view[:, rows] = class_probabilities([self, *others], unsure, range(k, k + 1), classes, config)
            seen = torch.cat([seen, view], dim=2)
        return seen


# ---------------------------------------------------------------------------------------------------------------------
# The commands.

RECIPES: dict[str, tuple[type[Config], type[Model]]] = {"paper": (Config, Model), "plus": (Plus, PlusModel)}


def load(source: str | Path | settings.Source = "ulip2", **options: Any) -> Model:
    """A backbone by its name or its checkpoint's path, or a tuned model by its run's folder.

    The options are the fields of `harness.settings.Source`, such as device="cpu".
    """
    backbone, run = runs.open_source(source, **options)
    encoder = backbone.build(ENCODERS, run.tuned if run else {})
    if not run:
        return Model(encoder, backbone, len(encoder.blocks))
    _, kind = RECIPES[run.recipe]
    return kind(encoder, backbone, run.frozen_blocks(len(encoder.blocks)), run, run.classes, run.extras)


def tune(untuned: Model, part: Part, config: Config, journal: runs.Journal) -> Model:
    """A copy of the model, tuned on these shots."""
    backbone, classes = untuned.backbone, Classes(part.classes, untuned.encode_classes(part.prompts))
    z_image = classes.z_text.new_zeros(len(part.labels), 1, classes.z_text.shape[1])
    if config.alpha:
        z_image = library.embeddings(part.dense(), config.renders, config.renderer, backbone)
    shots = Shots(part.objects(backbone.device), part.labels.to(backbone.device), classes, z_image)
    _, kind = RECIPES[config.recipe]
    model = kind(copy.deepcopy(untuned.encoder), backbone, untuned.frozen, taught=part.classes)
    with journal.training(backbone):
        fine_tune(model, shots, config, journal)
        model.finish(shots, config)
    return model


def train(config: Config) -> runs.Results:
    """Tune a backbone on a few shots of each class, then test it."""
    untuned = load(config)
    config = config.with_defaults(points=untuned.backbone.points)
    task, pictures = Task(config), library.identity() if config.alpha else None
    with runs.Run(config, task, untuned.backbone, pictures=pictures) as run:
        if not run.finished:
            model = tune(untuned, task.shots, config, run.journal)
            run.keep(model.encoder.state_dict(), model.extras, untuned.encode_points)
            for shots, parts in task.trials:  # just these shots, unless so few shapes are left that folds take turns
                tested = model if shots is task.shots else tune(untuned, shots, config, runs.Journal())
                score(tested, parts, config, run)
    return run.results


@dataclass(frozen=True, kw_only=True)
class Evaluation(Inference, settings.Experiment, runs.FromRun):
    """Test a tuned run or a backbone on any data."""


def evaluate(config: Evaluation) -> runs.Results:
    model = load(config)
    config = config.with_defaults(points=model.backbone.points)
    task = Task(config, model.run.past if model.run else None)
    with runs.Run(config, task, model.backbone, model.run) as run:
        if not run.finished:
            score(model, task.parts, config, run)
    return run.results


@dataclass(frozen=True, kw_only=True)
class Prediction(Inference, inference.Labelling):
    """Name the object in each file."""


def predictions(model: Model, reader: inference.Reader, config: Prediction) -> Iterator[inference.Labelled]:
    names, prompts = inference.classes_and_prompts(config, model.run)
    classes = Classes(names, model.encode_classes(prompts))
    for batch in reader.batches(model.backbone.device):
        z = embed([model, model.untuned] if model.run else [model], batch.objects.clouds)
        probabilities = classify(model, batch.objects._replace(z=z[:1]), classes, config)
        yield from inference.labelled(batch, names, probabilities, inference.unknown(z[-1], model.run))


def predict(config: Prediction) -> None:
    model = load(config)
    config = config.with_defaults(points=model.backbone.points)
    with inference.Reader(config.files, config, model.run) as reader:
        output.print_predictions(predictions(model, reader, config), config)


def embed_files(config: inference.Embedding) -> None:
    model = load(config)
    with inference.Reader(config.files, config.with_defaults(points=model.backbone.points), model.run) as reader:
        output.write_embeddings(reader, model.encode_points, config.out)


def main(argv: Sequence[str] | None = None) -> None:
    commands = {
        "train": cli.Command(train, {name: config for name, (config, _) in RECIPES.items()}),
        "eval": cli.Command(evaluate, {"": Evaluation}),
        "predict": cli.Command(predict, {"": Prediction}),
        "embed": cli.Command(embed_files, {"": inference.Embedding}),
    }
    cli.main(commands, argv)


if __name__ == "__main__":
    main()
