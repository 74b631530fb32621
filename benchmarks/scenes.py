"""Generated images with objects of many sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

CLASSES = ("red", "green", "blue")


@dataclass
class Scenes:
    images: list[Tensor]  # uint8 [3, H, W], on the host, as a loader gives them
    targets: list[dict[str, Tensor]]

    def on(self, device: torch.device) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        """The arguments of a model's `forward`, ours or torchvision's."""
        targets = [{name: tensor.to(device) for name, tensor in target.items()} for target in self.targets]
        return [image.to(device) / 255 for image in self.images], targets


def with_masks(scenes: Scenes) -> Scenes:
    """Give each object the ellipse in its box as a mask [H, W]."""
    targets = []
    for image, target in zip(scenes.images, scenes.targets):
        targets.append(target | {"masks": ellipses(target["boxes"], image.shape[1], image.shape[2])})
    return Scenes(scenes.images, targets)


def ellipses(boxes: Tensor, height: int, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.T[..., None, None]
    x, y = torch.arange(width) + 0.5, torch.arange(height)[:, None] + 0.5
    return (((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 <= 1).byte()


def random_boxes(count: int, height: int, width: int, generator: torch.Generator | None = None) -> Tensor:
    """Sides from about 16 to 512 px, as many small as large, clipped to the image."""
    size = torch.tensor([width, height])
    largest = min(512, height, width)
    centres = torch.rand(count, 2, generator=generator) * size
    scales = 16 * (largest / 16) ** torch.rand(count, 1, generator=generator)
    sides = scales * (0.7 + 0.6 * torch.rand(count, 2, generator=generator))
    return torch.cat([(centres - sides / 2).clamp(min=0), (centres + sides / 2).minimum(size)], 1)


def make_scenes(count: int, size: tuple[int, int], objects: int, seed: int = 0) -> Scenes:
    """Coloured rectangles on a cloudy background, the smaller in front. The brightest channel is the class."""
    generator, scenes = torch.Generator().manual_seed(seed), Scenes([], [])
    for _ in range(count):
        clouds = torch.rand(1, 3, size[0] // 16, size[1] // 16, generator=generator)
        image = 0.2 + 0.4 * functional.interpolate(clouds, size, mode="bilinear")[0]
        boxes = random_boxes(objects, *size, generator).round()
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1).argsort(descending=True)]
        labels = torch.randint(1, len(CLASSES) + 1, (objects,), generator=generator)
        for (left, top, right, bottom), label in zip(boxes.long().tolist(), labels.tolist()):
            colour = 0.5 * torch.rand(3, 1, 1, generator=generator)
            colour[label - 1] += 0.5
            image[:, top:bottom, left:right] = colour
        scenes.images.append((255 * image).byte())
        scenes.targets.append({"boxes": boxes, "labels": labels})
    return scenes
