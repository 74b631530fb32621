"""Masks that were smoothed or compressed: each shade at an edge goes back to one of the colours that it blends."""

import numpy as np

from detector.portable.masks import Masks

_MAX_COLOURS = 12  # that noise may blur, and still be told apart
FAINT = 20  # levels of noise, which nobody sees in black or white
_MAX_EDGE = 12  # pixels over which an object's colour fades


def has_soft_edges(labels: np.ndarray, masks: Masks, values: np.ndarray) -> bool:
    """Tell shades from labels: the values [H, W] change in slopes and not in steps, or are mostly scattered specks."""
    if len(masks) < 2:
        return False
    slopes = steps = 0
    for lines in (labels, labels.T):
        rises, falls = lines[1:] > lines[:-1], lines[1:] < lines[:-1]
        slopes += int(np.count_nonzero(rises[1:] & rises[:-1] | falls[1:] & falls[:-1]))
        steps += int(np.count_nonzero(rises | falls))
    if slopes > 0.1 * steps:  # packed cells 5 pixels wide reach 0.06, and a filter gives about 0.5
        return True
    pieces = np.bincount(masks.parts()[1], minlength=len(masks))
    are_specks = (pieces >= 3) & (masks.areas() < 3 * pieces)
    is_black_and_white = values[-1] == 255 and ((values <= FAINT) | (values >= 255 - FAINT)).all()
    if is_black_and_white and (are_specks[:-1].all() or ((values > FAINT) & (pieces > 1))[:-1].any()):
        return True
    return bool(are_specks.sum() >= max(4, len(masks) / 2))


def hardened(pixels: np.ndarray, is_lossy: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the plain colours [K, C] of pixels [H, W, C], and which each pixel is [H, W]. None for a photo."""
    bands = np.moveaxis(pixels, 2, 0).astype(np.int16 if pixels.itemsize == 1 else np.float64, order="C")
    shades, picture = _shades(bands)
    contrast = float(np.ptp(shades, axis=0).max())
    flat = _flat(bands, int(contrast / 12) * is_lossy)
    sloped = np.bincount(picture[~flat], minlength=len(shades))
    counts = np.bincount(picture.ravel()) - sloped
    colours = _plain_colours(shades, counts, sloped, contrast / (6 if is_lossy else 12), is_lossy)
    for _ in range(_MAX_COLOURS):
        nearest, errors = _nearest(shades, colours)
        if errors.max() <= 0.75 * contrast:
            break
        colours = np.vstack([colours, shades[errors.argmax()]])  # of objects too small for a flat inside
    if (counts + sloped)[errors > contrast / 5].sum() > 0.2 * picture.size or (
        is_lossy and len(colours) > _MAX_COLOURS
    ):
        return None
    if len(colours) <= 2:
        return colours, nearest[picture]
    # The nearest colour will not do: an edge that fades from 200 to 0 passes through another object's 100.
    # So a pixel gets the first colour or that of the object beside it.
    owners = nearest.astype(np.min_scalar_type(len(colours)))[picture] * flat
    for _ in range(_MAX_EDGE):
        for lines in (owners, owners[::-1], owners.T, owners.T[::-1]):
            np.copyto(lines[1:], lines[:-1], where=lines[1:] == 0)
    chosen, edge = nearest[picture], ~flat
    shade, owner = picture[edge], owners[edge]
    owner = np.where(owner, owner, _nearest(shades, colours[1:])[0][shade] + 1)
    to_first, to_owner = (np.square(shades[shade] - one).sum(1) for one in (colours[0], colours[owner]))
    chosen[edge] = owner * (to_owner <= to_first)
    return colours, chosen


def _shades(bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct pixels [S, C] of bands [C, H, W], and which each pixel is [H, W]."""
    line = bands.reshape(len(bands), -1)
    firsts = np.flatnonzero(np.append(True, (line[:, 1:] != line[:, :-1]).any(0)))  # runs are far fewer to sort
    _, places, inverse = np.unique(65536.0 ** np.arange(len(bands)) @ line[:, firsts], True, True)
    picture = inverse.astype(np.int32).repeat(np.diff(firsts, append=line.shape[1]))
    return line[:, firsts[places]].T.astype(np.float64), picture.reshape(bands.shape[1:])


def _flat(bands: np.ndarray, noise: int) -> np.ndarray:
    """Tell which pixels are like all within two steps of them."""
    flat = np.ones(bands.shape[1:], bool)
    for band in bands:
        for values, marks in ((band, flat), (band.T, flat.T)):
            for step in (1, 2):
                alike = np.abs(values[step:] - values[:-step]) <= noise
                marks[step:] &= alike
                marks[:-step] &= alike
    return flat


def _plain_colours(
    shades: np.ndarray, flat: np.ndarray, sloped: np.ndarray, radius: float, is_lossy: bool
) -> np.ndarray:
    """Pick the shades with the most flat pixels. Each stands for the rarer ones within the radius."""
    order = np.argsort(-flat, kind="stable")[: max(1, np.count_nonzero(flat))]
    if shades.shape[1] == 1 and not is_lossy and 1 < np.ptp(shades[order]) < 2 * len(order):  # the objects' numbers
        return shades[order]
    colours: list[np.ndarray] = []
    while len(order):
        distances = np.abs(shades - shades[order[0]]).max(1)
        # A wide edge has flat spots too, above all within a JPEG's noise, but no shade of it stands out.
        share = flat[distances <= radius / 6].sum() / (flat + sloped)[distances <= radius].sum()
        if not colours or share > (0.25 if is_lossy else 0.05):
            colours.append(shades[order[0]])
        order = order[distances[order] > radius]
    return np.array(colours)


def _nearest(shades: np.ndarray, colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each shade's nearest colour, and by how much a band differs from it at most."""
    nearest, least = np.zeros(len(shades), np.int32), np.full(len(shades), np.inf)
    for index, colour in enumerate(colours):
        distances = np.square(shades - colour).sum(1)
        nearest[distances <= least], least = index, np.minimum(least, distances)
    return nearest, np.abs(shades - colours[nearest]).max(1)
