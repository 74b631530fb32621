"""A plain vision transformer from timm, such as DINOv2, as a backbone. B images, C channels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.backbones.recompute import recomputed
from detector.model.backbones.timm_backbone import timm_model
from detector.model.layers.conv_linear import Conv, Linear
from detector.model.layers.norms import make_norm
from detector.runtime.torch_private import has_hooks

_PATCH, _STAGES = 16, 4
_STEM_CHANNELS, _FINE_CHANNELS, _JOINED_CHANNELS = 32, 96, 256


class VitBackbone(nn.Module):
    """Each quarter of the blocks is a stage. Its last block attends to the whole image, and the others within windows.

    The stages are numbered as a ResNet's: the embeddings are stage 1.
    """

    strides = (4, 8, 16, 32)
    channels = (_STEM_CHANNELS, _FINE_CHANNELS, _JOINED_CHANNELS, _JOINED_CHANNELS)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.name, self.windows, self.recompute = config.backbone, config.attention_windows, config.recompute
        self.size_divisor = _PATCH * self.windows
        self.body = body = _transformer(self.name)
        self.adapter = Adapter(_STAGES * body.embed_dim, config)
        self.stage_ends = [len(body.blocks) * (stage + 1) // _STAGES for stage in range(_STAGES)]
        if config.frozen_stages:
            body.requires_grad_(False)
            body.blocks[[0, *self.stage_ends][config.frozen_stages - 1] :].requires_grad_(True)
            body.norm.requires_grad_(config.frozen_stages <= _STAGES)

    def pretrained_state(self, path: Path) -> dict[str, Tensor]:
        """Return the weights of `body` from a file of timm's, resampled to our patches."""
        return _transformer(self.name, path).state_dict()

    def forward(self, images: Tensor) -> list[Tensor]:
        grid = images.shape[2] // _PATCH, images.shape[3] // _PATCH
        tokens, maps = self._embed(images), []
        for number, block in enumerate(self.body.blocks, 1):
            if number in self.stage_ends:
                whole = tokens.unflatten(0, (-1, self.windows**2)).flatten(1, 2)
                tokens = self._run(block, whole).reshape(tokens.shape)
                maps += [self.body.norm(tokens).to(images.dtype)] * self.stage_ends.count(number)
            else:
                tokens = self._run(block, tokens)
        patches = torch.cat(maps, 2)[:, self.body.num_prefix_tokens :]
        return self.adapter(images, _from_windows(patches, self.windows, *grid))

    def _embed(self, images: Tensor) -> Tensor:
        """Return the tokens [B * windows, its tokens, C]. Each window starts with its own copy of the class token."""
        body = self.body
        patches, prefix_count = body.patch_embed.proj(images), 0 if body.no_embed_class else body.num_prefix_tokens
        positions = body.pos_embed[:, prefix_count:].unflatten(1, body.patch_embed.grid_size).permute(0, 3, 1, 2)
        positions = functional.interpolate(positions, patches.shape[2:], mode="bilinear")
        tokens = _to_windows(patches + positions, self.windows)
        if prefix := [one for one in (body.cls_token, body.reg_token) if one is not None]:
            first = torch.cat(prefix, 1) + (body.pos_embed[:, :prefix_count] if prefix_count else 0)
            tokens = torch.cat([first.expand(tokens.shape[0], -1, -1), tokens], 1)
        return body.norm_pre(tokens)

    def _run(self, block: nn.Module, tokens: Tensor) -> Tensor:
        if not self.recompute:
            return block(tokens)
        drops = any(has_hooks(one) or getattr(one, "p", 0) or getattr(one, "drop_prob", 0) for one in block.modules())
        return recomputed(block, tokens, draws_random_numbers=drops, has_torch_layers=True)


class Adapter(nn.Module):
    """The new layers, which make a pyramid of the transformer's one stride. A small stem gives them fine detail."""

    def __init__(self, inputs: int, config: ModelConfig) -> None:
        super().__init__()
        self.stem = Conv(3, _STEM_CHANNELS, 7, 4)
        self.stem_4 = Conv(_STEM_CHANNELS, _STEM_CHANNELS, 3)
        self.stem_8 = Conv(_STEM_CHANNELS, _FINE_CHANNELS, 3, 2)
        self.join = Linear(inputs, _JOINED_CHANNELS, bias=False)
        self.join_norm = make_norm("gn", _JOINED_CHANNELS, config)
        self.enlarge = Conv(_JOINED_CHANNELS, 4 * _FINE_CHANNELS, 1, bias=False)  # for the quarters of a patch
        self.mix = Conv(_FINE_CHANNELS, _FINE_CHANNELS, 3)
        for conv in (self.stem, self.stem_4, self.stem_8, self.mix):
            nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")

    def forward(self, images: Tensor, patches: Tensor) -> list[Tensor]:
        finest = self.stem_4(self.stem(images).relu()).relu()
        joined = self.join_norm(self.join(patches.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
        fine = self.stem_8(finest) + functional.pixel_shuffle(self.enlarge(joined), 2)
        return [finest, self.mix(fine.relu()).relu(), joined, functional.max_pool2d(joined, 2)]


def _transformer(name: str, weights: Path | None = None) -> Any:
    """Return timm's model without what only its classifier needs."""
    body = timm_model(name, weights, patch_size=_PATCH, num_classes=0)
    if body.pos_embed is None or hasattr(body, "dist_token") or list(body.patch_embed.norm.parameters()):
        raise UserError(f"model.backbone: {name} embeds its patches otherwise than a plain vision transformer.")
    body.attn_pool = body.fc_norm = None
    if isinstance(body.norm, nn.Identity):
        body.norm = nn.LayerNorm(body.embed_dim, elementwise_affine=False)
    return body


def _to_windows(patches: Tensor, windows: int) -> Tensor:
    """[B, C, H, W] to [B * windows**2, a window's patches, C]."""
    count, channels, rows, columns = patches.shape
    cut = patches.permute(0, 2, 3, 1).reshape(count, windows, rows // windows, windows, columns // windows, channels)
    return cut.transpose(2, 3).reshape(count * windows**2, -1, channels)


def _from_windows(tokens: Tensor, windows: int, rows: int, columns: int) -> Tensor:
    """Undo `_to_windows`. The map is channels-last."""
    cut = tokens.reshape(-1, windows, windows, rows // windows, columns // windows, tokens.shape[2])
    return cut.transpose(2, 3).reshape(-1, rows, columns, tokens.shape[2]).permute(0, 3, 1, 2)
