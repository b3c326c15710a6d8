"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, arXiv 1708.07747), as Debian's dataset-fashion-mnist installs it."""

import gzip
import os
from pathlib import Path
from typing import Literal

import numpy as np

from bnnrt.core.layers import Array

FOLDER = Path(os.environ.get("BNNRT_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(part: Literal["train", "t10k"]) -> tuple[Array, Array]:
    """The images, float32 [N, 1, 28, 28] in [0, 1], and their labels."""
    pixels, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return pixels.reshape(-1, 1, 28, 28) / np.float32(255), labels.astype(np.int64)
