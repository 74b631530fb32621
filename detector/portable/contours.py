"""Tracing a bitmap into polygons that run along the pixels' edges, so that filling them gives it back exactly."""

import numpy as np

Ring = list[tuple[int, int]]  # the x and y of its corners


def trace(bitmap: np.ndarray) -> list[Ring]:
    """Return one polygon for each part of the bitmap. A hole is joined to its part by a cut of no width."""
    padded = np.pad(bitmap, 1)
    successors = _successors(padded)
    rings = []
    for start in list(successors):  # from the top, so that the ring above a hole comes before it
        ring, corner = [], start
        while corner in successors:
            ring.append(corner[:2])
            corner = successors.pop(corner)
        if ring:
            rings.append(ring)

    parts: list[Ring] = []
    for ring in rings:
        x, y = ring[0]  # the left end of its top edge
        if padded[y + 1, x + 1]:
            parts.append(ring)
        else:
            top = int(np.flatnonzero(~padded[: y + 1, x + 1])[-1])  # where the part begins, straight above the hole
            _cut_to_hole(parts, (x, top), ring)
    return parts


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """Join polygons [K, 2] into one, by lines of no width, for formats that have one polygon an object."""
    path = [parts[0]]
    if len(parts) > 1:
        origin = parts[0][:1]
        for part in parts[1:]:
            bend = np.array([[part[0, 0], origin[0, 1]]])  # along the pixels' edges, the lines cover none
            path += [origin, bend, part, part[:1], bend]
    return np.concatenate(path)


def _successors(padded: np.ndarray) -> dict[tuple[int, int, int], tuple[int, int, int]]:
    """Link each corner to the next, clockwise around the object.

    A corner is x, y and which of the four pixels around that point it turns about: 0 and 1 above, 2 and 3 below.
    """
    around = np.stack([padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]], axis=-1)
    beside, stacked, opposite = around[..., [1, 0, 3, 2]], around[..., [2, 3, 0, 1]], around[..., ::-1]
    convex, concave = around & ~beside & ~stacked, ~around & beside & stacked & opposite
    ys, xs, pixels = np.nonzero(convex | concave)
    # Along each row and each column the corners pair up, as the two ends of an edge.
    across, down = np.empty((2, len(xs)), np.int64)
    for partners, order in ((across, np.lexsort((pixels & 1, xs, ys))), (down, np.lexsort((pixels >> 1, ys, xs)))):
        partners[order] = order.reshape(-1, 2)[:, ::-1].ravel()
    leaves_across = np.isin(pixels, (0, 3)) == convex[ys, xs, pixels]
    corners = list(zip(xs.tolist(), ys.tolist(), pixels.tolist()))
    return dict(zip(corners, (corners[index] for index in np.where(leaves_across, across, down).tolist())))


def _cut_to_hole(parts: list[Ring], point: tuple[int, int], hole: Ring) -> None:
    """Insert the hole into the edge that runs to the right from or through `point`."""
    x, y = point
    for part in reversed(parts):
        for index, ((x1, y1), (x2, y2)) in enumerate(zip(part, [*part[1:], part[0]]), 1):
            if y1 == y2 == y and x1 <= x < x2:
                part[index:index] = [point, *hole, hole[0], point]
                return
