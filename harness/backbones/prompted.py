"""The frozen text tower with learned tokens in its sentences, for the recipes that tune prompts."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import onednn
from .towers import Towers


class PromptedText:
    """The text tower on sentences that all begin alike, with learned tokens in the place of their first words.

    No token attends to a later one, so a beginning that sentences share is computed once, and no padding at all. They
    are laid out as one sequence, in which each token sees only its own sentence so far.
    """

    @torch.no_grad()
    def __init__(self, towers: Towers, sentences: Sequence[str], precision: str) -> None:
        import open_clip

        rows = [tuple(row[: row.argmax() + 1].tolist()) for row in open_clip.tokenize(list(sentences))]
        beginnings = dict.fromkeys(row[:n] for row in rows for n in range(1, len(row) + 1))
        place = {beginning: number for number, beginning in enumerate(beginnings)}
        mask = torch.full((len(place), len(place)), -torch.inf)
        for beginning, number in place.items():
            mask[number, [place[beginning[: n + 1]] for n in range(len(beginning))]] = 0

        model, self.device, self.bf16 = towers.model(), towers.device, precision == "bf16"
        words, positions = [each[-1] for each in place], [len(each) - 1 for each in place]
        self.positions = model.positional_embedding[positions].float()[None]
        self.tokens = model.token_embedding.weight[words].float()[None]  # (1, T, W)
        self.mask, self.ends = mask.to(self.device), [place[row] for row in rows]
        self.blocks, self.norm, self.projection = (
            copy.deepcopy(part).requires_grad_(False).float()
            for part in (model.transformer.resblocks, model.ln_final, model.text_projection)
        )
        for weight in self.blocks.parameters():
            if self.bf16 and weight.ndim == 2:  # once, or autocast would convert it in every step
                weight.data = weight.bfloat16()

    def __call__(self, prompts: Tensor) -> Tensor:
        """The tokens (depth, n, W) that each of the first blocks reads after the start token -> embeddings (C, D)"""

        def prompted(x: Tensor, depth: int) -> Tensor:
            return torch.cat([x[:, :1], prompts[depth, None], x[:, 1 + prompts.shape[1] :]], dim=1)

        x = prompted(self.tokens, 0) + self.positions
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16), onednn.quicker(self.device):
            for depth, block in enumerate(self.blocks):
                x = block(prompted(x, depth) if 0 < depth < len(prompts) else x, attn_mask=self.mask)
        return F.normalize(self.norm(x[0, self.ends]) @ self.projection, dim=1)
