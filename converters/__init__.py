"""ONNX to ONNX: read, recognise, fuse, pack, verify."""
