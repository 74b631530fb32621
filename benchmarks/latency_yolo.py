"""YOLO11n's side of benchmarks/latency.py. Ultralytics is AGPL, so this runs only in an environment of its own."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import ultralytics
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.nms import non_max_suppression

from benchmarks.latency_side import RUNTIMES, Detect, Graph, serve


def letterboxed(image: np.ndarray, height: int, width: int) -> tuple[np.ndarray, float]:
    """Return the network's input [1, 3, height, width], and the factor by which the image was resized."""
    scale = min(height / image.shape[0], width / image.shape[1])
    resized = cv2.resize(image, (round(image.shape[1] * scale), round(image.shape[0] * scale)))
    padded = np.full((1, 3, height, width), 114, np.uint8)
    padded[0, :, : resized.shape[0], : resized.shape[1]] = resized.transpose(2, 0, 1)
    return padded * np.float32(1 / 255), scale


def detect(graph: Graph, input_size: list[int], image: np.ndarray) -> torch.Tensor:
    """Do only what the boxes need, which is less than Ultralytics' own predictor does."""
    pixels, scale = letterboxed(image, *input_size)
    return non_max_suppression(torch.as_tensor(graph(pixels)[0]))[0][:, :4] / scale


def calibration_set(images: np.ndarray, class_count: int) -> str:
    """Write the images as a data set without labels, and return its file."""
    (folder := Path("calibration", "images").absolute()).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        cv2.imwrite(str(folder / f"{number}.png"), image[..., ::-1])
    file = folder.with_name("data.yaml")
    file.write_text(json.dumps({"train": str(folder), "val": str(folder), "nc": class_count}))
    return str(file)


def detectors(job: dict[str, Any], images: np.ndarray) -> dict[str, Detect]:
    ultralytics.settings.update(sync=False)
    torch.manual_seed(0)
    size, yolo = job["input_size"], ultralytics.YOLO("yolo11n.yaml")
    model = DetectionModel("yolo11n.yaml", nc=job["classes"], verbose=False)
    model.task, model.args, yolo.model = yolo.task, yolo.model.args, model
    # With the norms' initial statistics the activations would fade to denormal numbers, which are slow.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.from_numpy(np.concatenate([letterboxed(image, *size)[0] for image in images])))
    export, data = partial(yolo.export, imgsz=size, device="cpu"), calibration_set(images, job["classes"])
    # Each runtime gets the int8 file that Ultralytics makes for it. That of ONNX comes first: it removes the fp32 file.
    files = {("ONNX Runtime", "int8"): Path(export(format="onnx", quantize=8, data=data))}
    [files["OpenVINO", "int8"]] = Path(export(format="openvino", quantize=8, data=data)).glob("*.xml")
    files = dict.fromkeys([(runtime, "fp32") for runtime in RUNTIMES], Path(export(format="onnx"))) | files
    model = model.eval().fuse(verbose=False).to(memory_format=torch.channels_last)
    torch.set_num_threads(job["threads"])  # the export has set its own number
    cv2.setNumThreads(job["threads"])

    @torch.no_grad()
    def in_pytorch(pixels: np.ndarray) -> Any:
        return model(torch.from_numpy(pixels).contiguous(memory_format=torch.channels_last))

    graphs: dict[str, Graph] = {"PyTorch, fp32": in_pytorch}
    for (runtime, dtype), path in files.items():
        graphs[f"{runtime}, {dtype}"] = RUNTIMES[runtime](path, job["threads"])
    return {name: partial(detect, graph, size) for name, graph in graphs.items()}


if __name__ == "__main__":
    serve(detectors)
