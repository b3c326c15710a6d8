"""Trains the zoo's `fashion-react`, and packs its weights. Needs the `train` extra, Fashion-MNIST and a GPU.

It never reads the test images. The held-out training images only show progress: the last weights are the ones kept.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional

from bnnrt.core.layers import Array
from bnnrt.models import fashion_mnist, fashion_react

DEVICE = "cuda"
STEM, HELD_OUT, BATCH, RATE, MARGIN = 64, 2000, 256, 4e-3, 1
ROUNDS = 6  # each ends with a checkpoint
BURST = 10  # steps between two looks at the clock


class Sign(torch.autograd.Function):
    """With the gradient of a clip."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, -1, 1)


class Layer(nn.Module):
    """RSign, a convolution by ±α, batch norm, the shortcut and RPReLU, in the precision of its input."""

    def __init__(self, inputs: int, size: int, stride: int, copies: int) -> None:
        super().__init__()
        self.size, self.stride, self.copies, self.channels = size, stride, copies, inputs * copies
        self.latent = nn.Parameter(0.05 * torch.randn(self.channels, size * size * inputs))
        self.norm = nn.BatchNorm2d(self.channels)
        nn.init.constant_(self.norm.weight, 0.5)
        self.shift = nn.Parameter(torch.zeros(inputs))
        self.before, self.slope, self.after = (
            nn.Parameter(torch.full((self.channels,), start)) for start in (0.0, 0.25, 0.0)
        )

    def alpha(self) -> Tensor:
        return self.latent.detach().abs().mean(1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        filters = (self.alpha() * Sign.apply(self.latent)).to(x.dtype)
        filters = filters.view(self.channels, self.size, self.size, -1).permute(0, 3, 1, 2)
        shift, before, after = (own.to(x.dtype)[:, None, None] for own in (self.shift, self.before, self.after))
        y = self.norm(functional.conv2d(Sign.apply(x + shift), filters, stride=self.stride, padding=self.size // 2))
        x = functional.avg_pool2d(x, 2) if self.stride > 1 else x
        x = torch.cat([x] * self.copies, 1) if self.copies > 1 else x
        return functional.prelu(y + x + before, self.slope.to(x.dtype)) + after


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters, self.norm = nn.Parameter(0.2 * torch.randn(STEM, 9)), nn.BatchNorm2d(STEM)
        self.layers, channels = nn.Sequential(), STEM
        for shape in fashion_react.LAYERS:
            self.layers.append(Layer(channels, *shape))
            channels = self.layers[-1].channels
        self.head = nn.Linear(channels, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.conv2d(x, self.filters.to(x.dtype).view(STEM, 1, 3, 3), padding=1)
        x = self.layers(self.norm(x.contiguous(memory_format=torch.channels_last)))
        return self.head(x.permute(0, 2, 3, 1).mean((1, 2)).float())  # so that the gradient is channels-last too


def packed(model: Network) -> dict[str, Array]:
    def rows(norm: nn.BatchNorm2d) -> Tensor:
        return torch.stack([norm.weight, norm.bias, norm.running_mean, norm.running_var])

    tensors = {"stem.filters": model.filters, "stem.norm": rows(model.norm)} | model.head.state_dict(prefix="head.")
    for index, layer in enumerate(model.layers):
        own = {name: getattr(layer, name) for name in ("shift", "before", "slope", "after")}
        own |= {"signs": layer.latent >= 0, "alpha": layer.alpha(), "norm": rows(layer.norm)}
        tensors |= {f"{index}.{name}": tensor for name, tensor in own.items()}
    arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    return {name: np.packbits(array, axis=1) if array.dtype == bool else array for name, array in arrays.items()}


def augmented(images: Tensor) -> Tensor:
    """Each is moved by up to MARGIN pixels, and half are mirrored."""
    count, line = len(images), torch.arange(28, device=DEVICE)
    y, x = line + torch.randint(2 * MARGIN + 1, (2, count, 1), device=DEVICE)
    x = torch.where(torch.rand(count, 1, device=DEVICE) < 0.5, x, x.flip(1))
    each = torch.arange(count, device=DEVICE)
    return functional.pad(images[:, 0], [MARGIN] * 4)[each[:, None, None], y[:, :, None], x[:, None]][:, None]


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """A step is hundreds of small kernels, which Python cannot launch as fast as they run."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def batches(count: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count, device=DEVICE)[count % BATCH :].view(-1, BATCH)


def main(
    output: Path = fashion_react.WEIGHTS,
    seconds: Annotated[float, typer.Option(help="The learning rate falls to zero over this time.")] = 52,
) -> None:
    torch.manual_seed(0)
    images, labels = (torch.from_numpy(array).to(DEVICE) for array in fashion_mnist.load("train"))
    model, count = Network().to(DEVICE), len(images) - HELD_OUT
    targets = 0.9 * functional.one_hot(labels) + 0.01  # smoothed
    rate, loss = torch.zeros((), device=DEVICE), torch.zeros((), device=DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), rate, (0.9, 0.99), fused=True, capturable=True)
    order = batches(count)
    rows = next(order).clone()

    def step() -> None:
        optimiser.zero_grad()
        error = functional.cross_entropy(model(augmented(images[rows]).bfloat16()), targets[rows])
        error.backward()
        optimiser.step()
        loss.lerp_(error.detach(), 0.02)

    replay, steps, start = graphed(step), 0, time.monotonic()
    for done in range(1, ROUNDS + 1):
        while (share := (time.monotonic() - start) / seconds) < done / ROUNDS:
            rate.fill_(RATE * min(share / 0.03, (1 + math.cos(math.pi * share)) / 2))
            for batch in itertools.islice(order, BURST):
                rows.copy_(batch)
                replay()
            steps += BURST
            torch.cuda.synchronize()
        with torch.no_grad():
            for batch in itertools.islice(order, 40):  # the batch norms' statistics, for these signs and in float32
                model(images[batch])
            right = (model.eval()(images[count:]).argmax(1) == labels[count:]).float().mean()
        model.train()
        np.savez_compressed(output, allow_pickle=False, **packed(model))
        print(f"{steps * BATCH / count:.1f} epochs: loss {loss:.3f}, held-out accuracy {right:.2%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
