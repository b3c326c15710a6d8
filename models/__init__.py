"""The benchmark networks, and two small trained ones."""

from pathlib import Path

EXAMPLE = Path(__file__).with_name("digits.onnx")
