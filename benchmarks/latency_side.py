"""One side of benchmarks/latency.py: a process that times its own detectors on request.

It also runs in the peer's environment, so it imports `detector` only when asked.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

ANSWER = "answer:"  # sets our lines apart from what the libraries print
Detect = Callable[[np.ndarray], Any]  # from uint8 RGB [H, W, 3] to the final boxes [N, 4]
Graph = Callable[[np.ndarray], Sequence[np.ndarray]]  # from a file's one input to its outputs


def in_onnx_runtime(path: Path, threads: int) -> Graph:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda input: session.run(None, {name: input})


def in_openvino(path: Path, threads: int) -> Graph:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(str(path), "CPU", settings)
    return lambda input: compiled(input).to_tuple()


RUNTIMES = {"ONNX Runtime": in_onnx_runtime, "OpenVINO": in_openvino}


def serve(prepare: Callable[[dict[str, Any], np.ndarray], Mapping[str, Detect]]) -> None:
    """Print the names of the detectors. Then answer each name on stdin with one's seconds and boxes for an image."""
    sys.modules["openvino_telemetry"] = None  # or OpenVINO and its quantiser would report to their makers
    job = json.loads(sys.argv[1])
    images = np.load(job["images"])
    detectors, clock = prepare(job, images), time.process_time if job["cpu_time"] else time.perf_counter
    print(ANSWER, json.dumps(list(detectors)), flush=True)
    for line in sys.stdin:
        detect = detectors[line.strip()]
        detect(images[0])  # another detector has just had the caches
        start = clock()
        found = [np.asarray(detect(image)) for image in images]
        seconds = (clock() - start) / len(images)
        if not all(np.isfinite(boxes).all() for boxes in found):
            raise SystemExit(f"{line.strip()} gives boxes that are not finite")
        print(ANSWER, json.dumps([seconds, sum(map(len, found)) / len(images)]), flush=True)


def our_detectors(job: dict[str, Any], images: np.ndarray) -> dict[str, Detect]:
    """Return the checkpoint in PyTorch, and each of its files in each runtime."""
    import torch

    import detector

    torch.set_num_threads(job["threads"])
    model = detector.load(job["checkpoint"])
    detectors: dict[str, Detect] = {"PyTorch, fp32": lambda image: detector.predict(model, image)[0]["boxes"]}
    for dtype, path in job["files"].items():
        for runtime, open_file in RUNTIMES.items():
            graph = open_file(Path(path), job["threads"])
            detectors[f"{runtime}, {dtype}"] = lambda image, graph=graph: graph(image.transpose(2, 0, 1).copy())[0]
    return detectors


if __name__ == "__main__":
    serve(our_detectors)
