"""The papers' losses. Each is a mean over images, so parts of a batch add up to the whole."""

import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stereosr_models.training.settings import Recipe

Loss = Callable[[Tensor, Tensor], Tensor]


def frequency_charbonnier(result: Tensor, truth: Tensor) -> Tensor:
    """The released form, for which the weight of 0.01 was tuned: unnormalised, real and imaginary parts apart."""
    difference = torch.view_as_real(torch.fft.rfft2(result - truth))
    return (difference.square() + 1e-12).sqrt().sum(-1).mean()


class Perceptual(nn.Module):
    """The mean squared error of VGG-16's features, averaged over relu1_2, relu2_2 and relu3_3."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        try:
            timm = importlib.import_module("timm")
        except ImportError as error:
            raise ValueError("the VGG loss needs timm: install stereosr with its `perceptual` extra") from error
        vgg = timm.create_model("vgg16.tv_in1k", pretrained=True)
        self.stages = nn.ModuleList([vgg.features[:4], vgg.features[4:9], vgg.features[9:16]]).requires_grad_(False)
        self.register_buffer("mean", torch.tensor(vgg.pretrained_cfg["mean"]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor(vgg.pretrained_cfg["std"]).view(3, 1, 1))

    def forward(self, result: Tensor, truth: Tensor) -> Tensor:
        features, errors = [(x - self.mean) / self.deviation for x in (result, truth)], []
        for stage in self.stages:
            features = [stage(x) for x in features]
            errors.append(F.mse_loss(features[0].float(), features[1].float()))
        return torch.stack(errors).mean()


def build_loss(recipe: Recipe, device: torch.device) -> Loss:
    main, _, extra = recipe.loss.partition("+")
    pixel_loss: Loss = F.mse_loss if main == "mse" else F.l1_loss
    if not extra:
        return pixel_loss
    extra_loss: Loss = frequency_charbonnier if extra == "frequency" else Perceptual().to(device)
    return lambda result, truth: pixel_loss(result, truth) + recipe.extra_loss_weight * extra_loss(result, truth)
