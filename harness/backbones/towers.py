"""The frozen text and image encoders. Embeddings are cached by content, so most runs never load them."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from ..errors import UserError
from ..storage import atomic, cache_dir, digest, read_tensors
from ..terminal import progress

if TYPE_CHECKING:
    from PIL.Image import Image

SHIPPED = Path(__file__).parents[2] / "demo" / "embeddings.safetensors"


@cache
def _shipped() -> dict[str, Tensor]:
    return read_tensors(SHIPPED)[0] if SHIPPED.exists() else {}


class Towers:
    """An open_clip model that is published under a name."""

    def __init__(self, architecture: str, weights: str, device: torch.device) -> None:
        self.architecture, self.weights, self.device = architecture, weights, device

    @cached_property
    def identity(self) -> str:
        return f"{self.architecture}/{self.weights}"

    def build(self) -> tuple[Any, Callable[["Image"], Tensor]]:
        import open_clip

        try:
            model, _, preprocess = open_clip.create_model_and_transforms(self.architecture, self.weights)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"new prompts or images need the CLIP model {self.identity}, which could not be downloaded. "
                f"Connect once, or copy a Hugging Face cache that holds it and set HF_HOME. ({error})"
            ) from error
        return model, preprocess

    @cached_property
    def _loaded(self) -> tuple[Any, Callable[["Image"], Tensor]]:
        model, preprocess = self.build()
        return model.to(self.device).eval(), preprocess

    def unload(self) -> None:
        """Give the memory back. The next embedding that is not cached loads the model again."""
        self.__dict__.pop("_loaded", None)

    def key(self, item: "str | Image") -> str:
        """The name of a sentence's or an image's embedding in the cache."""
        return digest(self.identity, item if isinstance(item, str) else torch.tensor(np.asarray(item.convert("RGB"))))

    def encode_text(self, sentences: Sequence[str]) -> Tensor:
        def encode(batch: list[str]) -> Tensor:
            import open_clip

            # No token attends to a later one, so the padding after the longest sentence can go.
            model, tokens = self._loaded[0], open_clip.tokenize(batch).to(self.device)
            n = int(tokens.argmax(1).max()) + 1
            cropped = {"positional_embedding": model.positional_embedding[:n], "attn_mask": model.attn_mask[:n, :n]}
            return torch.func.functional_call(model, cropped, kwargs={"text": tokens[:, :n]})[1]

        return self._cached(sentences, encode, "prompts")

    def encode_image(self, images: Sequence["Image"]) -> Tensor:
        def encode(batch: list["Image"]) -> Tensor:
            model, preprocess = self._loaded
            pixels = torch.stack([preprocess(image.convert("RGB")) for image in batch])
            return model.encode_image(pixels.to(self.device))

        return self._cached(images, encode, "images")

    def _cached(self, items: Sequence[Any], encode: Callable[[list[Any]], Tensor], what: str) -> Tensor:
        if isinstance(items, str) or not len(items):
            raise UserError(f"expected a list of one or more {what}")
        keys = [self.key(item) for item in items]
        path = {key: cache_dir() / "embeddings" / f"{key}.npy" for key in keys}
        missing = {k: item for k, item in zip(keys, items, strict=True) if not (k in _shipped() or path[k].exists())}
        todo = list(missing)
        for rows in progress(devices.slices(len(todo), 16), f"embedding {what}", unit_scale=16):
            batch = todo[rows]
            with torch.no_grad(), devices.autocast(self.device, "fp32"), devices.FastLinear():
                embeddings = F.normalize(encode([missing[key] for key in batch]), dim=-1)
            for key, embedding in zip(batch, embeddings.cpu().numpy(), strict=True):
                with atomic(path[key]) as scratch:
                    np.save(scratch, embedding)
        rows = [_shipped()[key] if key in _shipped() else torch.from_numpy(np.load(path[key])) for key in keys]
        return torch.stack(rows).to(self.device)


class SlipTowers(Towers):
    """SLIP ViT-B/16, to which ULIP's encoders are aligned. OpenAI's CLIP has the same width and an unrelated space."""

    def __init__(self, read: Callable[[], dict[str, Tensor]], device: torch.device) -> None:
        self.read, self.device = read, device

    @cached_property
    def identity(self) -> str:
        state = self.read()
        return digest(*(state[key] for key in sorted(state)))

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
