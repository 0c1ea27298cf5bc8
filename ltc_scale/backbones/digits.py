"""Networks for 32 px digits, trained from a random start."""

from torch import nn


def papers_network() -> nn.Module:
    """Three convolutions and two fully connected layers, to 2,048 features."""
    return nn.Sequential(
        *_convolution(3, 64, 5),
        nn.MaxPool2d(3, stride=2, padding=1),
        *_convolution(64, 64, 5),
        nn.MaxPool2d(3, stride=2, padding=1),
        *_convolution(64, 128, 5),
        nn.Flatten(),
        *_dense(8 * 8 * 128, 3072),
        nn.Dropout(),
        *_dense(3072, 2048),
    )


def small_network() -> nn.Module:
    """128 features, at a fifteenth of the operations: for a CPU."""
    return nn.Sequential(
        *_convolution(3, 32, 5, stride=2),
        *_convolution(32, 32, 3),
        *_convolution(32, 64, 3, stride=2),
        *_convolution(64, 64, 3),
        *_convolution(64, 128, 3, stride=2),
        nn.Flatten(),
        *_dense(4 * 4 * 128, 128),
    )


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _dense(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
