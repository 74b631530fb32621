"""Scaling samples of more than 8 bits to bytes, as `model.contrast` says."""

import numpy as np

Range = tuple[float, float]  # the values that become black and white

# What programs write for "no data", often without saying so. Each counts as that only below all other values.
_USUAL_NO_DATA = (-(2**31), -(2**31) + 1, -999_999, -99_999, -32_768, -32_767, -9999, -999)
_HIGH_NO_DATA = (9999, 32_767, 65_535, 99_999, 999_999)
_FAR = 8  # times the spread of the other values, which would leave those under 30 levels
_HUGE = 1e30  # the others are the ends of float32
_LEAST_SHARE = 0.25  # of the 256 levels, which a band gets however faint it is beside the others


def to_bytes(
    values: np.ndarray, contrast: str | None, is_colour: bool, no_data: float | None, is_shown: np.ndarray | None
) -> np.ndarray:
    """Scale [H, W, bands] to uint8. Pixels without data become black. They and those not shown set no range."""
    if values.dtype == np.uint8:
        return values
    bands = list(np.moveaxis(values, 2, 0))
    has_data = [_has_data(band, no_data) for band in bands]
    counted = (band[known if is_shown is None else known & is_shown] for band, known in zip(bands, has_data))
    extents = np.array([_extent(samples, contrast == "stretch") for samples in counted])
    pixels = np.empty(values.shape, np.uint8)
    for index, (black, white) in enumerate(_ranges(extents, values.dtype, contrast == "stretch", is_colour)):
        band = np.where(has_data[index], bands[index], black).astype(np.result_type(values.dtype, np.float32))
        pixels[..., index] = ((band - black) * (255 / (white - black))).clip(0, 255).round()
    return pixels


def _has_data(band: np.ndarray, no_data: float | None) -> np.ndarray:
    has_data = np.abs(band) < np.float32(_HUGE) if band.dtype.kind == "f" else np.ones(band.shape, bool)  # NaN fails
    if no_data is not None:
        has_data &= band != no_data
    while band.dtype.kind != "u" and has_data.any() and (lowest := band[has_data].min().item()) in _USUAL_NO_DATA:
        has_data &= band != lowest
    return has_data


def _extent(samples: np.ndarray, without_strays: bool) -> Range:
    """Return the lowest and highest value, perhaps without a few dead or hot pixels far from the rest."""
    if not samples.size:
        return np.inf, -np.inf
    lowest, highest = float(samples.min()), float(samples.max())
    if not without_strays:
        return lowest, highest
    # One value far from all others, of a kind that people choose, marks missing data. It ends up black or white.
    for mark in [lowest] * (lowest <= 0) + [highest] * (highest in _HIGH_NO_DATA or highest > _HIGH_NO_DATA[-1]):
        rest = samples[samples != mark]
        least, most = (float(rest.min()), float(rest.max())) if rest.size else (mark, mark)
        if 0 < _FAR * (most - least) < max(least - mark, mark - most):
            samples, lowest, highest = rest, least, most
    low, high = np.quantile(samples.astype(np.result_type(samples.dtype, np.float32)), [0.001, 0.999]).tolist()
    margin = high - low or np.inf
    return max(lowest, low - margin), min(highest, high + margin)


def _ranges(extents: np.ndarray, dtype: np.dtype, stretches: bool, is_colour: bool) -> list[Range]:
    """Give the bands one range, so that their ratios last. Colour looks the same with further bands as without."""
    low, high = extents[:, 0].min().item(), extents[:, 1].max().item()
    if not (stretches and high > low):
        return [(0.0, 65535.0 if dtype.kind != "f" else 1.0 if high <= 1 else 255.0)] * len(extents)
    if is_colour and len(extents) == 3:
        return [(low, high)] * 3
    colour = _ranges(extents[:3], dtype, stretches, is_colour) if is_colour else []
    return colour + [_narrowed((low, high), extent) for extent in extents[len(colour) :].tolist()]


def _narrowed(shared: Range, extent: Range) -> Range:
    """Zoom in on a band that the shared range would flatten, such as one in other units. It keeps its place."""
    (low, high), spread = shared, extent[1] - extent[0]
    width = spread / _LEAST_SHARE
    if not 0 < width < high - low:
        return shared
    black = extent[0] - (extent[0] - low) * (width - spread) / (high - low - spread)
    return black, black + width
