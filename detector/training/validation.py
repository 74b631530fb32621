"""Looking at the validation split during training."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import distributed

from detector.config.training import RunConfig
from detector.data.annotations import Annotations
from detector.inference.predictor import Predictor
from detector.inference.scoring import score
from detector.model.faster_rcnn import FasterRCNN
from detector.model.inputs import make_batch
from detector.model.layers import running_statistics
from detector.reports.pictures import draw_boxes
from detector.reports.scores import Scores
from detector.runtime import ranks
from detector.runtime.devices import autocast, scoring_precision

_PICTURES = 4
_DRAWN_SCORE = 0.5


@dataclass(frozen=True)
class Validation:
    scores: Scores
    losses: dict[str, float]  # empty without train.val_loss
    pictures: list[Image.Image]  # on rank 0


def validate(model: FasterRCNN, val: Annotations, config: RunConfig, device: torch.device) -> Validation:
    """All ranks call it together."""
    was_training, precision = model.training, scoring_precision(device, config.precision)
    if ranks.count() > 1 and device.type == "cpu":
        for tensor in running_statistics(model):  # only GPUs synchronise these; rank 0's are the ones that are saved
            distributed.broadcast(tensor, 0)
    model.eval()
    predictor = Predictor(model, device, precision)
    results = predictor.detect_split(val, config.data)
    losses = _mean_losses(model, val, config, device, precision) if config.train.val_loss else {}
    pictures = []
    for index in range(min(_PICTURES, len(val)) if ranks.index() == 0 else 0):
        image = val.read_image(index)
        [found] = predictor([image])
        boxes, scores, labels = found["boxes"], found["scores"], found["labels"]
        sure = scores >= _DRAWN_SCORE
        pictures.append(draw_boxes(image, boxes[sure], labels[sure], model.classes, scores[sure]))
    model.train(was_training)
    return Validation(ranks.on_first(lambda: score(val, results, model.config.max_detections)), losses, pictures)


@torch.no_grad()
def _mean_losses(
    model: FasterRCNN, val: Annotations, config: RunConfig, device: torch.device, precision: str
) -> dict[str, float]:
    rows = []
    with Predictor(model, device, precision).read_groups(val, config.data, "val loss") as groups:
        for index, image in (pair for indices, images in groups for pair in zip(indices, images)):
            target = dict(zip(("boxes", "labels"), val.targets(index)))
            batch, _ = make_batch([image], [target], model.config, len(model.classes), torch.float32, device)
            torch.manual_seed(index)  # the same samples at every evaluation
            with autocast(device, precision):
                rows.append({name: float(loss) for name, loss in model.losses(batch).items()})
    rows = [row for part in ranks.gather(rows) for row in part]
    return ranks.on_first(lambda: {name: float(np.mean([row[name] for row in rows])) for name in rows[0]})
