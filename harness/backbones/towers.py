"""The frozen text and image encoders. Embeddings are cached by content, so most runs never load them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import onednn
from ..devices import DTYPES
from ..errors import UserError
from ..hub import bound_timeout
from ..storage import cache_dir, cached, digest, digest_tensors, read_tensors, remembered
from ..terminal import progress
from . import checkpoints

if TYPE_CHECKING:
    from PIL.Image import Image

SHIPPED = Path(__file__).parents[2] / "demo" / "embeddings.safetensors"
BATCH = 16


@cache
def _shipped() -> dict[str, Tensor]:
    return read_tensors(SHIPPED)[0] if SHIPPED.exists() else {}


def _read_embedding(path: Path) -> Tensor:
    embedding = torch.from_numpy(np.load(path))
    if embedding.ndim != 1 or embedding.dtype != torch.float32 or not abs(embedding.norm() - 1) < 1e-5:
        raise ValueError("damaged")
    return embedding


class _Unfilled(torch.overrides.TorchFunctionMode):
    """Draws no random weights. They would all be overwritten, and take longer than loading the real ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_")):
            return torch.nn.init.zeros_(args[0] if args else kwargs["tensor"])
        return func(*args, **(kwargs or {}))


class Towers:
    """An open_clip model that is published under a name."""

    def __init__(self, architecture: str, weights: str, device: torch.device, precision: str = "fp32") -> None:
        self.architecture, self.weights, self.device = architecture, weights, device
        self.precision = precision
        self.known: dict[str, Tensor] = {}  # the sentences whose embeddings a run has stored
        self.expected: str | None = None  # the identity of the towers that made those
        self._loaded: dict[str, tuple[Any, Callable[[Image], Tensor]]] = {}

    @cached_property
    def identity(self) -> str:
        return f"{self.architecture}/{self.weights}"

    def build(self) -> tuple[Any, Callable[["Image"], Tensor]]:
        import open_clip

        bound_timeout()
        try:
            model, _, preprocess = open_clip.create_model_and_transforms(self.architecture, self.weights)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"new prompts or images need the CLIP model {self.identity}, which could not be downloaded. "
                f"Connect once, or copy a Hugging Face cache that holds it and set HF_HOME. ({error})"
            ) from error
        return model, preprocess

    def _load(self, precision: str) -> tuple[Any, Callable[["Image"], Tensor]]:
        if precision not in self._loaded:
            with _Unfilled():
                model, preprocess = self._loaded["fp32"] if "fp32" in self._loaded else self.build()
            self._loaded = {precision: (model.to(self.device, DTYPES[precision]).eval(), preprocess)}
        return self._loaded[precision]

    def unload(self) -> None:
        """Give the memory back. The next embedding that is not cached loads the model again."""
        self._loaded = {}

    def _check(self) -> None:
        if self.expected not in (None, self.identity):
            raise UserError("The text and image towers are not those that this run was tuned with. Restore their file.")

    def model(self) -> Any:
        """open_clip's own. Copy what you would change."""
        self._check()
        return self._load(self.precision)[0]

    def key(self, item: "str | Image") -> str:
        """The name of a sentence's or an image's embedding."""
        self._check()
        return digest(self.identity, item if isinstance(item, str) else torch.tensor(np.asarray(item.convert("RGB"))))

    def encode_text(self, sentences: Sequence[str]) -> Tensor:
        def encode(batch: list[str]) -> Tensor:
            import open_clip

            # No token attends to a later one, so the padding after the longest sentence can go.
            model, tokens = self.model(), open_clip.tokenize(batch).to(self.device)
            n = int(tokens.argmax(1).max()) + 1
            cropped = {"positional_embedding": model.positional_embedding[:n], "attn_mask": model.attn_mask[:n, :n]}
            return torch.func.functional_call(model, cropped, kwargs={"text": tokens[:, :n]})[1]

        _check_list(sentences, "prompts")
        new = [sentence for sentence in sentences if sentence not in self.known]
        found = self.known | dict(zip(new, self._cached(new, encode, "prompts", self.precision), strict=True))
        return torch.stack([found[sentence] for sentence in sentences]).to(self.device)

    def encode_image(self, images: Sequence["Image"], precision: str | None = None) -> Tensor:
        precision = precision or self.precision

        def encode(batch: list["Image"]) -> Tensor:
            model, preprocess = self._load(precision)
            pixels = torch.stack([preprocess(image.convert("RGB")) for image in batch])
            with onednn.quicker(self.device):
                return model.encode_image(pixels.to(self.device, DTYPES[precision]))

        _check_list(images, "images")
        return torch.stack(self._cached(images, encode, "images", precision)).to(self.device)

    def _cached(
        self, items: Sequence[Any], encode: Callable[[list[Any]], Tensor], what: str, precision: str
    ) -> list[Tensor]:
        def read(path: Path) -> Tensor:
            return _shipped()[path.stem] if path.stem in _shipped() else _read_embedding(path)

        def compute(places: list[int]) -> Iterator[Tensor]:
            for start in progress(range(0, len(places), BATCH), f"embedding {what}", unit_scale=BATCH):
                with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                    embeddings = encode([items[place] for place in places[start : start + BATCH]])
                yield from F.normalize(embeddings.float(), dim=-1).cpu()

        folder = cache_dir() / ("embeddings" if precision == "fp32" else f"embeddings-{precision}")
        paths = [folder / f"{self.key(item)}.npy" for item in items]
        return cached(paths, read, compute, lambda path, embedding: np.save(path, embedding.numpy()))


def _check_list(items: Sequence[Any], what: str) -> None:
    if isinstance(items, str) or not len(items):
        raise UserError(f"expected a list of one or more {what}")


class SlipTowers(Towers):
    """SLIP ViT-B/16, to which ULIP's encoders are aligned. OpenAI's CLIP has the same width and an unrelated space."""

    def __init__(self, files: Callable[[], list[Path]], device: torch.device) -> None:
        super().__init__("SLIP", "", device)
        self.files = files  # a later one's tensors replace an earlier one's

    def read(self) -> dict[str, Tensor]:
        states = (checkpoints.towers_in(checkpoints.read_checkpoint(file)) for file in self.files())
        return {key: tensor.float() for state in states for key, tensor in state.items()}

    @cached_property
    def identity(self) -> str:
        return remembered("towers", self.files(), lambda: digest_tensors(self.read()))

    def build(self) -> tuple[Any, Callable[["Image"], Tensor]]:
        import open_clip

        text = {"context_length": 77, "vocab_size": 49408, "width": 512, "heads": 8, "layers": 12}
        vision = {"timm_model_name": "vit_base_patch16_224", "timm_pool": "token", "timm_proj": "linear"}
        model = open_clip.CLIP(512, vision, text, quick_gelu=True)
        state = {key.replace("visual.", "visual.trunk."): tensor for key, tensor in self.read().items()}
        try:
            state["visual.head.proj.weight"] = state.pop("image_projection").T
            model.load_state_dict(state | {"logit_scale": model.logit_scale})  # the temperature is ours to set
        except (KeyError, RuntimeError) as error:
            raise UserError(f"the text and image towers are not SLIP ViT-B/16's: {str(error)[:300]}") from error
        imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
        return model, open_clip.image_transform(224, is_train=False, interpolation="bilinear", **imagenet)


def openai_clip(device: torch.device) -> Towers:
    return Towers("ViT-B-16-quickgelu", "openai", device)


def big_clip(device: torch.device, quick: str) -> Towers:
    """In fp32 it would take 10 GB of a GPU."""
    return Towers("ViT-bigG-14", "laion2b_s39b_b160k", device, quick if device.type == "cuda" else "fp32")
