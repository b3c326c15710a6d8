"""Trains models/digits.onnx, a small binary CNN, on 4,000 digits. Needs the `train` extra, and minutes of CPU."""

from pathlib import Path

import torch
from digits import training_and_held_out
from torch import Tensor, nn
from torch.nn import functional

OUTPUT = Path(__file__).parent.parent / "models" / "digits.onnx"
EPOCHS, BATCH = 25, 64


def binarise(x: Tensor) -> Tensor:
    """A sign that exports, with the gradient of a clip."""
    clipped = x.clamp(-1, 1)
    return torch.where(x >= 0, 1.0, -1.0) + (clipped - clipped.detach())


class Sign(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return binarise(x)


class BinaryConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, binarise(self.weight), padding=1)


class BinaryLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, binarise(self.weight))


def network() -> nn.Module:
    return nn.Sequential(
        *(BinaryConv(1, 32), nn.MaxPool2d(2), nn.BatchNorm2d(32), Sign()),
        *(BinaryConv(32, 64), nn.BatchNorm2d(64), Sign()),
        *(BinaryConv(64, 64), nn.MaxPool2d(2), nn.BatchNorm2d(64), Sign()),
        *(nn.Flatten(), BinaryLinear(64 * 7 * 7, 96), nn.BatchNorm1d(96), Sign()),
        *(BinaryLinear(96, 10), nn.BatchNorm1d(10)),
    )


def jitter(images: Tensor) -> Tensor:
    """Small rotations, scalings and shifts."""
    transforms = torch.eye(2, 3) + 0.08 * torch.randn(len(images), 2, 3)
    grid = functional.affine_grid(transforms, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def main() -> None:
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = (map(torch.from_numpy, part) for part in training_and_held_out())
    model = network()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for rows in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            functional.cross_entropy(model(jitter(images[rows])), labels[rows]).backward()
            optimiser.step()
        schedule.step()
        print(f"epoch {epoch} of {EPOCHS}", flush=True)

    model.eval()
    with torch.no_grad():
        print(f"held-out accuracy: {(model(test_images).argmax(1) == test_labels).float().mean():.2%}")
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    torch.onnx.export(
        model, (images[:2],), OUTPUT, input_names=["image"], output_names=["logits"], dynamic_axes=axes, dynamo=False
    )


if __name__ == "__main__":
    main()
