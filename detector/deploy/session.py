"""Running an ONNX export in ONNX Runtime, with its inner values laid open."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingOperator
from torch import Tensor

from detector.deploy.comparison import Values, last_image
from detector.errors import UserError
from detector.portable.onnx_file import INNER


class Session:
    def __init__(self, path: Path) -> None:
        model = onnx.load_model_from_string(path.read_bytes())
        onnx.checker.check_model(model, full_check=True)
        # Only this copy in memory gains outputs, and an input that overrides the constant of its name.
        inner = [name for node in model.graph.node for name in node.output if name.startswith(INNER)]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
        model.graph.input.append(onnx.helper.make_tensor_value_info("score_threshold", onnx.TensorProto.FLOAT, []))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors only: it warns about that input
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except MissingOperator as error:
            raise UserError(
                f"ONNX Runtime {onnxruntime.__version__} cannot run this model, so it cannot be checked:\n{error}\n"
                "Upgrade it: pip install --upgrade onnxruntime"
            ) from error

    def run(self, image: Tensor, score_threshold: float | None) -> Values:
        """With None, at the file's own threshold."""
        batched = self._session.get_inputs()[0].name == "images"
        # Behind another image, so that a graph which mixes a batch's images up is caught.
        inputs = {"images": torch.stack([image.flip(2), image]).numpy()} if batched else {"image": image.numpy()}
        if score_threshold is not None:
            inputs["score_threshold"] = np.array(score_threshold, np.float32)
        outputs = [output.name for output in self._session.get_outputs()]
        names = [name.removeprefix(INNER) for name in outputs]
        values = dict(zip(names, map(torch.from_numpy, self._session.run(None, inputs))))
        return last_image(values, set(names) - set(outputs)) if batched else values
