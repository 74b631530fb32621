"""Any timm model with maps at strides 4 to 32, as a backbone."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.backbones.recompute import recomputed


class TimmBackbone(nn.Module):
    """Its BatchNorms follow `model.norm`: frozen_bn keeps their statistics, and anything else trains them."""

    strides = (4, 8, 16, 32)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.name, self.body = config.backbone, _features(config.backbone)
        maps = self.body.feature_info.get_dicts()
        places = {one["reduction"]: place for place, one in enumerate(maps)}  # the last map of each stride
        if not places.keys() >= set(self.strides):
            raise UserError(
                f"model.backbone: {config.backbone} has maps at strides {list(places)}, not 4, 8, 16, 32.\n"
                "Of the transformers with one stride, timm's vit_* and deit* are supported."
            )
        self.places = [places[stride] for stride in self.strides]
        self.channels = [maps[place]["num_chs"] for place in self.places]
        self.channels_come_last = getattr(self.body, "output_fmt", None) == "NHWC"
        stem = next(module for module in self.body.modules() if isinstance(module, nn.Conv2d))
        if stem.bias is not None:
            # With timm's zeros a batch's padding has no variance, and each LayerNorm's gradient grows a thousandfold.
            nn.init.normal_(stem.bias, std=0.1)

        self.recompute = config.recompute
        if self.recompute and not isinstance(self.body, nn.ModuleDict):
            raise UserError(f"model.recompute: the stages of {config.backbone} cannot run apart. Set it to false.")
        last_frozen = places.get(2 ** (config.frozen_stages or 0))
        frozen = [] if last_frozen is None else _modules_up_to(self.body, maps[last_frozen]["module"])
        norms = [module for module in self.body.modules() if isinstance(module, nn.BatchNorm2d)]
        for module in frozen + (norms if config.norm == "frozen_bn" and not config.train_norm_affine else []):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
        self._fixed_norms = [
            norm for norm in norms if config.norm == "frozen_bn" or (config.frozen_statistics and norm in frozen)
        ]

    def pretrained_state(self, path: Path) -> dict[str, Tensor]:
        """Return the weights of `body` from a file of timm's."""
        return _features(self.name, path).state_dict()

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for norm in self._fixed_norms:
            norm.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self._stage_by_stage(images) if self.recompute else self.body(images)
        return [maps[place].permute(0, 3, 1, 2) if self.channels_come_last else maps[place] for place in self.places]

    def _stage_by_stage(self, x: Tensor) -> list[Tensor]:
        """Run timm's stages, each recomputed. timm's own checkpointing would count a batch twice in BatchNorm."""
        maps = []
        for name, stage in self.body.items():
            is_one_layer = not list(stage.children())
            x = stage(x) if is_one_layer else recomputed(stage, x, draws_random_numbers=True, has_torch_layers=True)
            if name in self.body.return_layers:
                maps.append(x[0] if isinstance(x, tuple | list) else x)
        return maps


def _features(name: str, weights: Path | None = None) -> Any:
    """Return timm's feature extractor, for images of any size."""
    is_fixed = timm_card(name).fixed_input_size
    if is_fixed:
        with suppress(UserError):  # only some models have this option
            return timm_model(name, weights, features_only=True, strict_img_size=False)
    body = timm_model(name, weights, features_only=True)
    if is_fixed and set(TimmBackbone.strides) <= set(body.feature_info.reduction()):
        raise UserError(f"model.backbone: {name} takes images of one size only.")
    return body


def timm_model(name: str, weights: Path | None = None, **options: Any) -> Any:
    """Build a model like timm/convnext_tiny. `weights` is a file of the classifier's, of which it may use a part."""
    loading = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights)}} if weights else {}
    try:
        with _notes_on_loading() as notes:
            model = _timm().create_model(name.removeprefix("timm/"), **options, **loading)
    except (RuntimeError, TypeError, AssertionError) as error:
        fault = f"does not fit the weights in {weights}" if weights else "cannot be built as a backbone"
        raise UserError(f"model.backbone: {name} {fault} ({str(error)[:200]}).") from error
    # An extractor drops the classifier only after loading, and may flatten `stages.0` into `stages_0`.
    own = {key.removeprefix("model.").replace(".", "_") for key in model.state_dict()}
    listed = [key for note in notes if note.startswith("Missing keys") for key in re.findall(r"[\w.]+", note)]
    if missing := [key for key in listed if key.replace(".", "_") in own]:
        raise UserError(f"model.backbone: {name} does not fit the weights in {weights}, which lack {missing[0]}.")
    return model


@contextmanager
def _notes_on_loading() -> Iterator[list[str]]:
    """Keep what timm would log. It warns of the classifier's spare weights, and only notes those that are missing."""
    logger, notes = logging.getLogger("timm.models._builder"), []
    level = logger.level

    def keep(record: logging.LogRecord) -> bool:
        notes.append(record.getMessage())
        return False

    logger.setLevel(logging.INFO)
    logger.addFilter(keep)
    try:
        yield notes
    finally:
        logger.removeFilter(keep)
        logger.setLevel(level)


def is_plain_vit(name: str) -> bool:
    timm_card(name)  # which names an unknown model
    return _timm().models.is_model_in_modules(name.removeprefix("timm/"), ["vision_transformer", "deit"])


def timm_card(name: str) -> Any:
    """Return timm's pretrained config of a model: its `mean` and `std`, and its weights' `hf_hub_id`."""
    timm, model = _timm(), name.removeprefix("timm/")
    try:
        return timm.models.get_pretrained_cfg(model, allow_unregistered=False)
    except RuntimeError as error:
        raise UserError(f"model.backbone: timm has no model '{model}'. timm.list_models() names them.") from error


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise UserError("A timm backbone needs that package: pip install timm") from error
    return timm


def _modules_up_to(body: nn.Module, name: str) -> list[nn.Module]:
    """Return the modules of `body` in their order, up to and including the module `name` and its children."""
    modules = list(getattr(body, "model", body).named_modules())
    # The extractor may have flattened `stages.0` into `stages_0`.
    inside = [f"{own}.".replace(".", "_").startswith(f"{name}.".replace(".", "_")) for own, _ in modules]
    end = len(inside) - inside[::-1].index(True)
    return [module for _, module in modules[:end]]
