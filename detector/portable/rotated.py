"""Rotated boxes [..., 5] as torchvision's CXCYWHR: centre, width, height, and degrees counter-clockwise.

A `library` is NumPy or PyTorch, so that the loader, the model and the runner share this arithmetic.
"""

import math
from typing import Any

import numpy as np

RADIANS = math.pi / 180  # in a degree


def rotated_corners(boxes: Any, library: Any = np) -> Any:
    """Return the x and y [..., 4, 2] of the corners, clockwise from that which is the top left at 0 degrees."""
    cos, sin = library.cos(boxes[..., 4] * RADIANS), library.sin(boxes[..., 4] * RADIANS)
    centres, along = boxes[..., :2], library.stack([cos, -sin], -1) * boxes[..., 2:3] / 2
    across = library.stack([sin, cos], -1) * boxes[..., 3:4] / 2
    return library.stack([centres + x * along + y * across for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))], -2)


def mapped_boxes(boxes: Any, x_row: Any, y_row: Any, library: Any = np) -> Any:
    """Follow an affine map, whose rows give the new x and y as factors on x, y and 1. Angles end in [-90, 90).

    Resizing shears a box a little. It stays a rectangle, and its longer side has more say in its angle.
    """
    (xx, xy, x_shift), (yx, yy, y_shift) = x_row, y_row
    x, y, width, height, degrees = (boxes[..., i] for i in range(5))
    cos, sin, sign = library.cos(degrees * RADIANS), library.sin(degrees * RADIANS), library.sign(xx * yy - xy * yx)
    ux, uy, vx, vy = xx * cos - xy * sin, yx * cos - yy * sin, xx * sin + xy * cos, yx * sin + yy * cos
    turn = library.arctan2(sign * vx * height**2 - uy * width**2, sign * vy * height**2 + ux * width**2)
    centre = xx * x + xy * y + x_shift, yx * x + yy * y + y_shift
    sides = width * (ux**2 + uy**2) ** 0.5, height * (vx**2 + vy**2) ** 0.5
    return library.stack([*centre, *sides, (turn / RADIANS + 90) % 180 - 90], -1)


def rotated_iou(boxes: Any, others: Any, library: Any = np) -> Any:
    """Return the IoU of each box with the other one in its place. kernels/rotated_box.h explains the way."""
    first, second = ([one[..., i] for i in range(5)] for one in (boxes, others))
    width, height, (x, y, ux, uy, vx, vy) = first[2], first[3], _seen_from(first, second, library)

    def clamp(value: Any, low: Any, high: Any) -> Any:
        return library.minimum(library.maximum(value, low), high)

    def crossings(start: Any, step: Any, side: Any, low: Any, high: Any) -> tuple[Any, Any]:
        step = library.where(abs(step) > 0, step, 1.0)
        middle, reach = -start / step, side / 2 / abs(step)
        return clamp(middle - reach, low, high), clamp(middle + reach, low, high)

    def clamped_integral(x: Any, y: Any, dx: Any, dy: Any) -> Any:
        begin, end = crossings(y, dy, height, zero, zero + 1)
        enters, leaves = crossings(x, dx, width, begin, end)
        before, after = (clamp(x + share * dx, -width / 2, width / 2) for share in (enters, leaves))
        return dy * (before * ((enters + leaves) / 2 - begin) + after * (end - (enters + leaves) / 2))

    def shared_with_hull(box: list[Any], x: Any, y: Any, ux: Any, uy: Any, vx: Any, vy: Any) -> Any:
        axes = (x, abs(ux) + abs(vx), box[2] / 2), (y, abs(uy) + abs(vy), box[3] / 2)
        sides = [library.minimum(half, at + reach) + library.minimum(half, reach - at) for at, reach, half in axes]
        return library.maximum(sides[0], zero) * library.maximum(sides[1], zero)

    zero = 0 * width
    shared = clamped_integral(x - ux - vx, y - uy - vy, 2 * ux, 2 * uy)
    shared = shared + clamped_integral(x + ux + vx, y + uy + vy, -2 * ux, -2 * uy)
    shared = shared + clamped_integral(x + ux - vx, y + uy - vy, 2 * vx, 2 * vy)
    shared = shared + clamped_integral(x - ux + vx, y - uy + vy, -2 * vx, -2 * vy)
    shared = library.minimum(shared, shared_with_hull(first, x, y, ux, uy, vx, vy))
    shared = library.minimum(shared, shared_with_hull(second, *_seen_from(second, first, library)))
    ious = shared / library.where(shared > 0, width * height + second[2] * second[3] - shared, 1.0)
    return library.where(ious > 0, library.minimum(ious, zero + 1), 0.0)  # not NaN either


def _seen_from(box: list[Any], other: list[Any], library: Any) -> tuple[Any, ...]:
    """Return the other's centre and half-sides, as x and y, in the frame in which `box` is upright around 0."""
    dx, dy, turn = other[0] - box[0], other[1] - box[1], (other[4] - box[4]) * RADIANS
    cos, sin = library.cos(box[4] * RADIANS), library.sin(box[4] * RADIANS)
    x, y = dx * cos - dy * sin, dx * sin + dy * cos
    cos, sin = library.cos(turn) / 2, library.sin(turn) / 2
    return x, y, other[2] * cos, -other[2] * sin, other[3] * sin, other[3] * cos
