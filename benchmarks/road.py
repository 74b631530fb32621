"""Labels for a few frames of car-detection.mp4, from intel-iot-devkit/sample-videos (CC BY 4.0).

The boxes are model-labelled. Four cars pass in the clip: two go up the picture, and two down.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from PIL import Image

from detector.inference.sources.video import VideoReader

LINE = (0, 216, 768, 216)
_CARS = {  # by frame: x1, y1, x2, y2
    20: [],
    62: [(283, 301, 476, 432)],
    72: [(272, 163, 470, 432)],
    82: [(270, 51, 429, 298)],
    96: [(284, 0, 400, 114)],
    140: [],
    190: [(142, 0, 270, 114), (330, 369, 484, 432)],
    198: [(117, 0, 263, 223), (317, 247, 490, 432)],
    208: [(81, 88, 251, 409), (314, 118, 479, 401)],
    218: [(66, 239, 238, 432), (308, 14, 456, 237)],
    228: [(310, 0, 432, 113), (83, 423, 195, 432)],
    322: [(175, 0, 325, 125)],
    332: [(131, 51, 308, 369)],
    342: [(116, 269, 297, 432)],
}


def labelled_frames(clip: Path) -> Iterator[tuple[Image.Image, list[tuple[str, tuple[int, ...]]]]]:
    with closing(VideoReader(clip)) as video:
        for frame, image in video.frames():
            if frame.number in _CARS:
                yield image, [("car", box) for box in _CARS[frame.number]]
