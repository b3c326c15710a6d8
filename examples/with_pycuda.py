"""Classifies images that are already on the GPU, on a pycuda stream, with no copies."""

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401 (the context that bnnrt shares; pycuda.autoinit would make another)
from pycuda import driver, gpuarray

import bnnrt
from bnnrt.models import EXAMPLE

images = np.zeros((2, 1, 28, 28), np.float32)
images[0, 0, 4:24, 13:16] = 1  # a one
images[1, 0, 6:9, 7:21] = images[1, 0, 6:25, 18:21] = 1  # a seven

model, stream = bnnrt.load(EXAMPLE), driver.Stream()
logits = model(gpuarray.to_gpu_async(images, stream=stream), stream=stream)
stream.synchronize()
print(type(logits).__name__, logits.get().argmax(1))
