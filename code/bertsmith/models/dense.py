"""A sentence-transformers model's Dense modules, as the one square layer for which a classifier's head has room."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from bertsmith.errors import UserError, first_line

Affine = tuple[Tensor, Tensor]  # a weight and a bias


def load_dense(files: Sequence[Path], width: int) -> Affine:
    """They are multiplied together, so all but the last must be linear. With no files, this is the identity."""
    weight, bias = torch.eye(width, dtype=torch.float64), torch.zeros(width, dtype=torch.float64)
    for file in files:
        try:
            state = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
            own = state["linear.weight"].double()
            weight, bias = own @ weight, own @ bias + state.get("linear.bias", 0.0)
        except Exception as error:  # each format has its own ways to be damaged
            message = f"Not the weights of a Dense module for this model ({first_line(error)}). Copy the model again."
            raise UserError(message, str(file)) from None
    return _square(weight, bias)


def _square(weight: Tensor, bias: Tensor) -> Affine:
    """A narrow layer is padded with zeros. A wide one is rotated into as many dimensions as its outputs can span."""
    outputs, width = weight.shape
    if outputs <= width:
        return nn.functional.pad(weight, (0, 0, 0, width - outputs)), nn.functional.pad(bias, (0, width - outputs))
    left, _, right = torch.linalg.svd(weight, full_matrices=False)
    rotation = (left @ right).T
    return rotation @ weight, rotation @ bias


def unit_scaled(weight: Tensor, bias: Tensor) -> Affine:
    """So that its outputs are about as large as its inputs. Where a norm follows, that changes nothing else."""
    scale = len(weight) ** 0.5 / weight.norm().clamp(min=1e-12)
    return weight * scale, bias * scale


def factors(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """[outputs, rank] and [rank, inputs]. Their product is the weight, less its weakest directions."""
    left, values, right = torch.linalg.svd(weight.double())
    return left[:, :rank], values[:rank, None] * right[:rank]
