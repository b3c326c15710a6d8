"""ONNX Runtime as a host that has never heard of us: no library, and every optimiser on."""

import onnx
import onnxruntime


def plain_session(model):
    onnx.checker.check_model(model, full_check=True)
    assert [own.domain for own in model.opset_import] == [""]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))
