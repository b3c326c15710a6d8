"""The backends that run a model, and the TensorRT builder."""
