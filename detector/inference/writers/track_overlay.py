"""What a tracked video shows besides its boxes: trails, the line and the running totals."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from detector.inference.tracking import Tracks
from detector.inference.writers.track_tables import describe
from detector.reports.pictures import class_colour, font, printable

_MOST_LINES = 12  # of totals


def draw_tracks(picture: Image.Image, tracks: Tracks, classes: Sequence[str], zoom: int) -> None:
    """Draw in place, on a frame that is enlarged by `zoom`."""
    draw, scale = ImageDraw.Draw(picture), (picture.width * picture.height) ** 0.5
    width = max(2, round(scale / 240))
    for id, track in tracks.alive.items():
        draw.line([(x * zoom, y * zoom) for x, y in track.trail], class_colour(id), width)
    if tracks.line:
        for colour, thickness in (("black", width + 2), ("yellow", width)):
            draw.line([end * zoom for end in tracks.line.ends], colour, thickness)
    totals = {(printable(name, classes.index(name) + 1), way): count for (name, way), count in tracks.totals.items()}
    text_font = font(max(11, round(5 + scale / 45)))
    height = round(text_font.size * 1.3)
    for number, text in enumerate(describe(totals, bool(tracks.line))[:_MOST_LINES]):
        draw.rectangle((0, number * height, text_font.getlength(text) + 4 * width, (number + 1) * height), "black")
        draw.text((2 * width, (number + 0.5) * height), text, "white", text_font, "lm")
