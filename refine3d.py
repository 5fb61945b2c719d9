"""ReFine3D: adapt a point-cloud/image/text model to a few labelled shapes, and keep what it knew.

Of three aligned encoders, only the last block of the point encoder is tuned. Each shape is seen in many augmented
views, and every view is pulled towards two frozen targets: the sentences that describe its class, and a picture of
the shape itself. At test time several views vote. Equation and table numbers are those of the paper, "Domain
Generalizable Adaptation of 3D Vision-Language Models via Regularized Fine-Tuning" (Paul, Patterson and Bouguila).

This file and kernels/ are the whole method, on tensors. Here it learns to tell rods from discs:

    import torch
    from refine3d import Config, PointBERT, Shots, classify, tune

    encoder = PointBERT(channels=3, groups=16, group_size=32, hidden=16, width=64, depth=2, dim=8)  # or a trained one
    labels = torch.arange(16) % 2
    clouds = (2 * torch.rand(16, 256, 3) - 1) * torch.tensor([[0.1, 1, 0.1], [0.7, 0.1, 0.7]])[labels, None]  # y is up
    z_text = torch.eye(2, 8)  # a unit vector for each class, as a text encoder would give
    config = Config(alpha=0, lr=0.02, momentum=0.9)  # we have no pictures, so no image loss
    tuned = tune(encoder, Shots(clouds[:8], labels[:8], z_text), config)
    print(classify(tuned.encoder, clouds[8:], z_text, config).probabilities.argmax(1))  # 0, 1, 0, 1, ...

Start at `tune`, then read `loss_terms` and `classify`. The encoder is an ordinary transformer, and can wait.
To run it on real shapes with a pre-trained model: `python refine3d.py train --data demo`.

Shapes are written with one alphabet:

    B  objects in a batch      N  points in a cloud     G  patches in a cloud      W  width of a token
    S  objects in all (shots)  K  views of an object    M  points in a patch       D  width of an embedding
    C  classes                 V  views of any objects  T  tokens, G + 1           R  renders of an object
"""

import copy
import importlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

# This file is also the package, so the folder beside it is `refine3d.kernels`. See docs/extending.md.
__path__ = [str(Path(__file__).parent)]
sys.modules.setdefault("refine3d", sys.modules[__name__])

from refine3d.kernels import pointnet, transformer
from refine3d.kernels.augment import augment
from refine3d.kernels.fps import farthest_points
from refine3d.kernels.knn import group

# ---------------------------------------------------------------------------------------------------------------------
# Table 1: the settings. Each field is also a flag, and each ablation is a field.


@dataclass(frozen=True, kw_only=True)
class Config:
    """Tune a backbone on a few shots of each class, then test it."""

    tune: Literal["last", "late", "middle", "early", "all"] = "last"  # which blocks are tuned (Table 12)
    lora_rank: int = 0  # tune low-rank updates to those blocks, not their weights (Table 18)
    lora_on: Literal["mlp", "attention", "both"] = "mlp"  # the layers that get such an update
    reestimate_bn: bool = False  # take the BatchNorm statistics from the shots, as Point-PRC does

    views: int = 16  # K, views of each shot; 0 trains on the clouds as they are
    views_once: bool = False  # draw the views once, so that the frozen layers run once and not every epoch
    scale: float = 0.2  # a view is scaled by a factor within 1 ± this
    jitter: float = 0.01  # standard deviation of the noise on a view's points

    alpha: float = 1.0  # weight of the image loss
    temperature: float = 0.07  # tau, which divides every cosine before a softmax
    epochs: int = 20  # passes over the shots
    batch_size: int = 32  # B, objects in a step, each with all its views
    lr: float = 0.0025  # SGD's first learning rate, which falls to 0 along a cosine
    momentum: float = 0.99  # SGD's
    weight_decay: float = 1e-5  # on the tuned weights
    seed: int = 1  # chooses the shots, their views and their order; --seeds 1 2 3 gives a mean and its spread

    test_views: int = 5  # K_test, the cloud itself among them
    top: int = 3  # H, how many of the most confident views are kept
    aggregate: Literal["vote", "mean"] = "vote"  # how the kept views decide

    # Only the harness reads the rest, to make tensors from files and to keep the results.

    data: str = ""  # demo, modelnet40, shapenet, sonn_pb, sonn_bg, sonn_only, ... or your own folder or table
    backbone: str | None = None  # ulip2 (the default; tiny for the demo), ulip, ulip2-rgb, small, tiny, or a checkpoint
    recipe: str = "paper"  # or plus (the default for your own data), probe, cache, prompt, point-prc; each has --help
    shots: int = 16  # labelled objects of each class
    protocol: Literal["base-to-new", "all-classes"] | None = None  # base-to-new on the paper's sets, else all-classes
    split: Literal["test", "val"] = "test"  # what to score on; choose settings on val
    points: int | None = None  # N, points in a cloud; by default the backbone's, 1,024 or for ulip2-rgb 10,000
    prompts: str = "shipped"  # where each class's sentences come from: shipped, template, wordnet or a JSON file
    prompts_per_class: int = 7  # Q, the most sentences that describe a class
    renders: int = 1  # R, pictures of each object (Table 16)
    renderer: Literal["builtin", "blender"] = "builtin"  # what takes them
    up: Literal["x", "y", "z", "-x", "-y", "-z", "any"] | None = None  # the axis that is up, if you know; any for none
    raw: bool = False  # leave your files as they are: remove no stray points or floor, and do not look for the up axis
    peer_axes: bool = False  # leave the benchmarks' axes as Point-PRC does, upright or not
    data_root: str | Path = "data"  # where benchmarks and checkpoints/ are looked for before any download
    out: str | Path | None = None  # the run's folder; by default one in --out-root, named after the settings
    out_root: str | Path = "runs"  # where such folders are made
    device: str = "auto"  # cpu, cuda, cuda:1, mps, ...
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is mixed precision where the hardware has it
    code: str | None = None  # a name for the code; a finished run is reused only under the same one

    # A subclass may change any of these.

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay)

    def losses(self, z: Tensor, batch: "Batch") -> dict[str, Tensor]:
        """All that `tune` minimises, by name."""
        extra = self.extra_loss(z, batch)
        return loss_terms(z, batch, self) | ({"extra": extra} if isinstance(extra, Tensor) else {})

    def extra_loss(self, z: Tensor, batch: "Batch") -> Tensor | float:
        """The place for a loss of your own, on all views of the batch, z (B, K, D). The paper has none."""
        return 0.0

    def extra_module(self, shots: "Shots") -> nn.Module:
        """Whatever that loss learns for itself. It is tuned along with the encoder, and is `batch.extra`."""
        return nn.Module()


# ---------------------------------------------------------------------------------------------------------------------
# The point encoder f_P (Eq. 2): PointBERT, a transformer whose tokens are patches of the cloud.

Features = tuple[Tensor, ...]  # what passes from an encoder's frozen part to its tuned part; one row for each cloud


class Encoder(nn.Module):
    """All that the method asks of a point encoder: a stack of blocks, and a forward pass that can pause in it."""

    blocks: nn.ModuleList

    def forward(self, clouds: Tensor) -> Tensor:
        return self.above(self.below(clouds, 0), 0)

    def below(self, clouds: Tensor, frozen: int) -> Features:
        """From clouds (B, N, xyz and perhaps rgb) through everything up to the end of `blocks[:frozen]`."""
        raise NotImplementedError

    def above(self, features: Features, frozen: int) -> Tensor:
        """From there through `blocks[frozen:]` to the embedding z_P (B, D), of unit length."""
        raise NotImplementedError

    def keep(self, batches: Iterable[Features], count: int) -> Features:
        """The features of `count` clouds, joined to last for many epochs. The harness spills large ones to disk."""
        return tuple(map(torch.cat, zip(*batches, strict=True)))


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
        self.widest = (groups + 1) * 4 * width  # values in a cloud's largest activation, by which the harness chunks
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
        cls, patches = x.split([1, x.shape[1] - 1], dim=1)
        pooled = torch.cat([cls.squeeze(1), patches.max(1).values], dim=1)  # (B, 2W)
        return F.normalize(self.projection(pooled).float(), dim=-1)

    def through(self, blocks: nn.ModuleList, x: Tensor, centers: Tensor) -> Tensor:
        position = self.position(F.pad(centers, (0, 0, 1, 0)))  # (B, T, W)
        position[:, :1] = self.cls_position  # the class token has no centre
        if transformer.suits(blocks, x):  # on a GPU, kernels do the same with fewer passes over memory
            return transformer.fused(blocks, x, position)
        for block in blocks:
            x = block(x + position)  # every block is given the positions anew
        return x


# ---------------------------------------------------------------------------------------------------------------------
# The targets, and the views. Every embedding has unit length, so a dot product is a cosine similarity.


class Shots(NamedTuple):
    """The labelled objects, and what the frozen text and image encoders f_T and f_I make of them."""

    clouds: Tensor  # (S, N, channels), y up, in the unit ball
    labels: Tensor  # (S,)
    z_text: Tensor  # (C, D): each class
    z_image: Tensor | None = None  # (S, R, D): each object's renders; None needs alpha=0


def class_embeddings(z_sentences: Sequence[Tensor]) -> Tensor:
    """Eq. 5: a class is the mean of its sentences (Q, D), so that no one wording gets memorised. -> z_T (C, D)"""
    return F.normalize(torch.stack([z.mean(0) for z in z_sentences]), dim=-1)


def make_views(clouds: Tensor, numbers: Tensor, seed: int, config: Config) -> Tensor:
    """One view of each of V clouds. View number 0 is the cloud itself. In any other, each point x becomes

        s R(a) x + e,   R(a) a turn about the up axis,   a ~ U(0, 2 pi),   s ~ U(1 ± scale),   e ~ N(0, jitter^2).

    The draws follow from the seed and the view's number alone, so a view is the same in any batch and on any device.
    """
    views = augment(clouds, numbers, seed, config.scale, config.jitter)
    return torch.where(numbers[:, None, None] == 0, clouds, views)  # (V, N, channels)


# ---------------------------------------------------------------------------------------------------------------------
# The losses (Section 3.2).


class Batch(NamedTuple):
    labels: Tensor  # (B,)
    z_text: Tensor  # (C, D)
    z_image: Tensor | None  # (B, R, D)
    # For a loss of your own:
    z_untuned: Callable[[], Tensor]  # the same views under the untuned encoder, (B, K, D)
    encoder: Encoder  # the one being tuned
    extra: nn.Module


def cross_entropy(z: Tensor, z_text: Tensor, labels: Tensor, tau: float) -> Tensor:
    """Eq. 3: a view must find its class y among the sentences. z (B, K, D) -> (B, K)

    L_CE = -log( exp(sim(z_P, z_T^y) / tau) / sum_c exp(sim(z_P, z_T^c) / tau) )
    """
    sim = z @ z_text.T  # (B, K, C)
    return -(sim / tau).log_softmax(2)[torch.arange(len(z), device=z.device), :, labels]


def contrast(z: Tensor, z_image: Tensor, tau: float) -> Tensor:
    """Eq. 6: a view must find its own object's render among those of the batch. z (B, K, D) -> (B, K)

    L_contrast = -log( exp(sim(z_P, z_I) / tau) / sum_j exp(sim(z_P, z_I^j) / tau) )
    """
    sim = torch.einsum("bkd,jrd->bkjr", z, z_image)  # (B, K, B, R)
    own = torch.arange(len(z), device=z.device)
    return -(sim / tau).log_softmax(2)[own, :, own].mean(2)


def loss_terms(z: Tensor, batch: Batch, config: Config) -> dict[str, Tensor]:
    """Their sum is Eq. 8. Each is a mean over the objects and their K views, which is Eq. 4 and 7."""
    terms = {"text": cross_entropy(z, batch.z_text, batch.labels, config.temperature).mean()}
    if config.alpha:
        if batch.z_image is None:
            raise ValueError("The image loss needs Shots.z_image. Without renders, give Config(alpha=0).")
        terms["image"] = config.alpha * contrast(z, batch.z_image, config.temperature).mean()
    return terms


# ---------------------------------------------------------------------------------------------------------------------
# Training.


class Tuned(NamedTuple):
    encoder: Encoder
    frozen: int | None  # how many blocks, and all before them, are as they were; None if nothing is
    losses: list[float]  # of each step


Steps = list[dict[str, Tensor]]  # each one's loss terms
Epochs = Callable[[int, torch.optim.Optimizer, Steps], Iterable[int]]


def tune(encoder: Encoder, shots: Shots, config: Config, epochs: Epochs = lambda count, *_: range(count)) -> Tuned:
    """A copy of the encoder, tuned on the shots. `epochs` may stand in for `range`, to show progress and to resume."""
    untuned, encoder = encoder.eval(), copy.deepcopy(encoder).requires_grad_(False)
    frozen = unfreeze(encoder, config)
    if config.reestimate_bn:
        torch.optim.swa_utils.update_bn(shots.clouds.split(4), encoder)
    views, extra = Views(encoder, untuned, frozen, shots.clouds, config), config.extra_module(shots)
    parameters = [*encoder.parameters(), *extra.to(shots.clouds.device).parameters()]
    optimizer = config.optimizer([parameter for parameter in parameters if parameter.requires_grad])
    rates = [each["lr"] for each in optimizer.param_groups]

    labels = shots.labels.to(shots.clouds.device)
    steps: Steps = []
    for epoch in epochs(config.epochs, optimizer, steps):
        order = torch.randperm(len(shots.clouds), generator=torch.Generator().manual_seed(seed_of(config, epoch)))
        batches = order.to(labels.device).split(config.batch_size)
        for done, rows in enumerate(batches):
            progress = (epoch + done / len(batches)) / config.epochs
            for each, rate in zip(optimizer.param_groups, rates, strict=True):
                each["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2

            features = views.of(rows, epoch)
            z = views.embed(encoder, features)  # Eq. 2: (B, K, D)
            z_image = None if shots.z_image is None else shots.z_image[rows]
            z_untuned = partial(views.z_untuned, rows, features)
            terms = config.losses(z, Batch(labels[rows], shots.z_text, z_image, z_untuned, encoder, extra))
            if done == 0 and "extra" in terms:
                check_owned(terms["extra"], parameters)

            torch.stack([*terms.values()]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps.append({name: term.detach() for name, term in terms.items()})

    merge_lora(encoder.requires_grad_(False))
    return Tuned(encoder, None if config.reestimate_bn else frozen, [float(sum(step.values())) for step in steps])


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
        encoder.blocks[start : max(stop, start + 1)].requires_grad_()
    return start


class Views:
    """The K views of every shot, as they leave the frozen layers: drawn anew in each epoch, or once and kept."""

    def __init__(self, encoder: Encoder, untuned: Encoder, frozen: int | None, clouds: Tensor, config: Config) -> None:
        self.encoder, self.untuned, self.frozen, self.clouds, self.config = encoder, untuned, frozen, clouds, config
        self.places = torch.arange(len(clouds) * max(1, config.views)).view(len(clouds), -1).to(clouds.device)  # (S, K)
        self.batches = torch.arange(len(clouds), device=clouds.device).split(config.batch_size)
        self.kept: Features | None = None
        if config.views_once or not config.views:
            self.kept = encoder.keep((self.of(rows, 0) for rows in self.batches), self.places.numel())

    @torch.no_grad()
    def of(self, rows: Tensor, epoch: int) -> Features:
        places = self.places[rows].flatten()  # (B * K,)
        if self.kept:
            return tuple(feature[places.to(feature.device)] for feature in self.kept)
        clouds = self.clouds[rows].repeat_interleave(self.places.shape[1], dim=0)  # (B * K, N, channels)
        numbers = 1 + places if self.config.views else 0 * places
        views = make_views(clouds, numbers, seed_of(self.config, epoch), self.config)
        return (views,) if self.frozen is None else self.encoder.below(views, self.frozen)

    def embed(self, encoder: Encoder, features: Features) -> Tensor:
        z = encoder(*features) if self.frozen is None else encoder.above(features, self.frozen)
        return z.unflatten(0, (-1, self.places.shape[1]))  # (B, K, D)

    @torch.no_grad()
    def z_untuned(self, rows: Tensor, features: Features) -> Tensor:
        return self.all_untuned[rows] if self.kept else self.embed(self.untuned, features)

    @cached_property
    def all_untuned(self) -> Tensor:
        return torch.cat([self.embed(self.untuned, self.of(rows, 0)) for rows in self.batches])  # (S, K, D)


def seed_of(config: Config, epoch: int) -> int:
    """All of an epoch's randomness comes from this number, so a run that was killed resumes to the same result."""
    return config.seed * 1_000_003 + epoch + 1


def check_owned(loss: Tensor, parameters: list[nn.Parameter]) -> None:
    """A parameter that the optimizer has never heard of would silently stay as it is."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:  # the list grows until it holds the loss's whole graph
        nodes += {before for before, _ in node.next_functions if before and before not in nodes}
    if {id(node.variable) for node in nodes if hasattr(node, "variable")} - set(map(id, parameters)):
        raise ValueError("extra_loss uses parameters that nothing trains. Make them in extra_module, or detach them.")


# ---------------------------------------------------------------------------------------------------------------------
# Test-time augmentation (end of Section 3.2).


class Answer(NamedTuple):
    probabilities: Tensor  # (B, C): an object's class is the most probable one
    views: Tensor  # (B, K, C): what each view made of it, the cloud itself first


@torch.no_grad()
def classify(encoder: Encoder, clouds: Tensor, z_text: Tensor, config: Config) -> Answer:
    """Name each of the clouds (B, N, channels). With an untuned encoder, this is zero-shot classification."""
    z = embed_views(encoder.eval(), clouds, range(config.test_views), config)  # (B, K, D)
    views = (z @ z_text.T / config.temperature).softmax(2)  # Eq. 1
    return Answer(decide(views, config), views)


def embed_views(encoder: Callable[[Tensor], Tensor], clouds: Tensor, numbers: range, config: Config) -> Tensor:
    """These K views of each cloud. All clouds get the same draws, so no answer depends on the others. -> (B, K, D)"""
    B, at_once = len(clouds), min(512, 2**22 // clouds.shape[1])
    each = torch.arange(len(numbers) * B, device=clouds.device).split(at_once)
    z = [encoder(make_views(clouds[some % B], numbers.start + some // B, 0, config)) for some in each]
    return torch.cat(z).unflatten(0, (-1, B)).transpose(0, 1)


def decide(probabilities: Tensor, config: Config) -> Tensor:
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
# The way to the harness, which reads files, keeps runs and is the command line. Nothing above needs it.

if TYPE_CHECKING:
    from refine3d.harness.api import *  # noqa: F403
    from refine3d.harness.cli import main as main


def __getattr__(name: str) -> Any:
    if name in ("load", "train", "evaluate", "main", "Model", "Recipe", "Plus", "Evaluation", "UserError", "ENCODERS"):
        return getattr(importlib.import_module(f"refine3d.harness.{'cli' if name == 'main' else 'api'}"), name)
    raise AttributeError(f"module 'refine3d' has no attribute {name!r}")


if __name__ == "__main__":
    importlib.import_module("refine3d.harness.cli").command()
