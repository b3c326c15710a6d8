"""The benchmark networks, and one small trained example."""

from pathlib import Path

EXAMPLE = Path(__file__).with_name("digits.onnx")
