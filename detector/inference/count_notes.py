"""Telling the user, once for each cause, that a count may be too low."""

from detector.inference.onnx_detector import Detector, OnnxDetector
from detector.inference.sources.inputs import Input
from detector.portable.counting import cap_note, scale_note
from detector.portable.detections import Detections
from detector.runtime.log import log


class CountNotes:
    """Names the first such image at once, since a stream may never end."""

    def __init__(self, model: Detector) -> None:
        self._model, self._images, self._capped, self._has_noted_scale = model, 0, 0, False

    def add(self, source: Input, found: Detections) -> None:
        model, name = self._model, f"{source.path or f'images[{self._images}]'}{source.frame_suffix}"
        self._images += 1
        self._capped += bool(found.caps)
        if found.caps and self._capped == 1:
            log.warning(cap_note(name, found, model.config, isinstance(model, OnnxDetector)))
        note = scale_note(name, source.image.original_size, model.config, model.training_scale)
        if note and not self._has_noted_scale:
            self._has_noted_scale = True
            log.warning(note)

    def close(self) -> None:
        if self._capped > 1:
            log.warning(f"Caps may have cut short the counts of {self._capped:,} of {self._images:,} images.")
