"""A bnnrt model in Triton's Python backend. `bnnrt deploy` copies this file as it is, to be the model's `model.py`.

The server's Python needs only NumPy and ONNX Runtime. Everything particular to the model is in its config.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config, folder = json.loads(arguments["model_config"]), Path(__file__).parent
        self._inputs, self._outputs = ([tensor["name"] for tensor in config[key]] for key in ("input", "output"))
        self._batches = config["max_batch_size"] > 0
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(config["parameters"]["library"]["string_value"])
        provider: Any = "CPUExecutionProvider"
        if arguments["model_instance_kind"] == "GPU":
            onnxruntime.preload_dlls()
            tf32 = config["parameters"]["use_tf32"]["string_value"]
            provider = ("CUDAExecutionProvider", {"device_id": arguments["model_instance_device_id"], "use_tf32": tf32})
        self._session = onnxruntime.InferenceSession(
            str(folder / "model.onnx"), options, [provider], disabled_optimizers=["WeightBiasQuantization"]
        )
        self._session.disable_fallback()

    def execute(self, requests: list[Any]) -> list[Any]:
        """The requests that the batcher has gathered are one run. If that fails, each gets its own answer."""
        try:
            return self._respond(requests)
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            if len(requests) > 1:
                return [response for request in requests for response in self.execute([request])]
            return [triton.InferenceResponse(error=triton.TritonError(str(error)))]

    def _respond(self, requests: list[Any]) -> list[Any]:
        given = {
            name: [triton.get_input_tensor_by_name(own, name).as_numpy() for own in requests] for name in self._inputs
        }
        results = self._session.run(
            self._outputs, {name: np.concatenate(x) if self._batches else x[0] for name, x in given.items()}
        )
        ends = np.cumsum([len(x) for x in given[self._inputs[0]][:-1]], dtype=int)
        shares = zip(*(np.split(y, ends) if self._batches else [y] for y in results), strict=True)
        return [triton.InferenceResponse(list(map(triton.Tensor, self._outputs, share))) for share in shares]
