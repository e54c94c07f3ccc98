"""What researchers do to a layer. Each edit is registered with a test of whether it applies to a layer."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

EDITS = {}


def edit(applies):
    def register(change):
        EDITS[change.__name__] = applies, change
        return change

    return register


def is_conv(layer):
    return isinstance(layer, nn.Conv2d)


def has_matrix(layer):
    return isinstance(layer, (nn.Conv2d, nn.Linear))


def is_norm2d(layer):
    return type(layer).__name__.endswith("LayerNorm2d")


def is_leaf(layer):
    return not list(layer.children())


def takes_one_tensor(layer):
    return is_leaf(layer) or (isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward)


def replace(model, path, layer):
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, layer.train(model.training))


@edit(takes_one_tensor)
def forward_hook(model, path, layer):
    layer.register_forward_hook(lambda _, inputs, output: output.sin())


@edit(takes_one_tensor)
def forward_pre_hook(model, path, layer):
    layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] / 2,))


@edit(has_matrix)
def backward_hook(model, path, layer):
    layer.register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],))
    layer.register_forward_hook(lambda _, inputs, output: output)
    for other in model.modules():  # torch refuses a change in place after such a hook.
        if getattr(other, "inplace", False):
            other.inplace = False


@edit(is_leaf)
def subclass(model, path, layer):
    base = type(layer)
    layer.__class__ = type(base)(base.__name__, (base,), {"forward": lambda self, x: base.forward(self, x).sin()})


@edit(is_leaf)
def patched_forward(model, path, layer):
    forward = layer.forward
    layer.forward = lambda x: forward(x).sin()


@edit(is_conv)
def patched_conv_forward(model, path, layer):
    convolve = layer._conv_forward
    layer._conv_forward = lambda x, weight, bias: convolve(x, weight.sin(), bias)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.gain = base, nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        result = self.base(x)
        return result + self.gain * result.sin()


@edit(takes_one_tensor)
def wrapper(model, path, layer):
    replace(model, path, LoRA(layer))


@edit(is_conv)
def instance_norm_behind(model, path, layer):
    """At batch 1 torch's gradients can be wrong, so an independent oracle gets the same norm in groups."""
    channels = layer.out_channels
    norm = (
        nn.GroupNorm(channels, channels, 0.1, False)
        if hasattr(model, "is_oracle")
        else nn.InstanceNorm2d(channels, 0.1)
    )
    if not path.endswith("sca.1"):  # That map has one pixel.
        replace(model, path, nn.Sequential(layer, norm))


class ViewingGroupNorm(nn.Module):
    def forward(self, x):
        return F.layer_norm(x.view(2 * len(x), -1), [x[0].numel() // 2]).view(x.shape)


@edit(is_norm2d)
def other_norm(model, path, layer):
    if path.startswith("patch_embed"):
        return
    replace(model, path, nn.Sequential(ViewingGroupNorm(), nn.GroupNorm(4, len(layer.weight))))


@edit(lambda layer: isinstance(layer, nn.Linear))
def namesake(model, path, layer):
    class Linear(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x.mean(-1, keepdim=True) * self.lora

    other = Linear(layer.in_features, layer.out_features)
    other.lora = nn.Parameter(torch.randn(layer.out_features))
    replace(model, path, other)


@edit(is_conv)
def dilated_replacement(model, path, layer):
    replace(model, path, nn.Conv2d(layer.in_channels, layer.out_channels, 3, 1, 2, 2, layer.groups))


@edit(is_conv)
def like_replacement(model, path, layer):
    settings = layer.kernel_size, 1, layer.padding, layer.dilation, layer.groups, layer.bias is not None
    replace(model, path, nn.Conv2d(layer.in_channels, layer.out_channels, *settings))


@edit(lambda layer: is_conv(layer) and any(layer.padding))
def padding_mode(model, path, layer):
    layer.padding_mode = "replicate"


@edit(lambda layer: is_conv(layer) and any(layer.padding))
def dilation(model, path, layer):
    layer.dilation, layer.padding = (tuple(2 * side for side in sides) for sides in (layer.dilation, layer.padding))


_NUMBERS = ("eps", "negative_slope", "p", "attention_dropout")


@edit(lambda layer: any(hasattr(layer, name) for name in _NUMBERS))
def number(model, path, layer):
    for name in _NUMBERS:
        if hasattr(layer, name):
            setattr(layer, name, 0.4)


@edit(lambda layer: has_matrix(layer) and layer.bias is not None)
def no_bias(model, path, layer):
    layer.bias = None


@edit(has_matrix)
def weight_norm(model, path, layer):
    parametrizations.weight_norm(layer)
    layer.parametrizations.weight.original0.detach().mul_(2)


@edit(has_matrix)
def spectral_norm(model, path, layer):
    nn.utils.spectral_norm(layer)
    # Eval mode does no power iteration.
    left, _, right = torch.linalg.svd(layer.weight_orig.detach().flatten(1))
    layer.weight_u.copy_(left[:, 0])
    layer.weight_v.copy_(right[0])


@edit(lambda layer: hasattr(layer, "beta"))
def parametrised_scale(model, path, layer):
    parametrize.register_parametrization(layer, "beta", nn.Sigmoid())


@edit(lambda layer: hasattr(layer, "beta"))
def scalar_scale(model, path, layer):
    layer.beta = nn.Parameter(torch.tensor(0.5))


@edit(has_matrix)
def pruning(model, path, layer):
    prune.l1_unstructured(layer, "weight", 0.5)


@edit(lambda layer: getattr(layer, "attn_mask", None) is not None)
def mask_buffer(model, path, layer):
    layer.attn_mask.data.zero_()


@edit(lambda layer: hasattr(layer, "relative_position_index"))
def index_buffer(model, path, layer):
    layer.relative_position_index = layer.relative_position_index.flip(0)


@edit(lambda layer: isinstance(getattr(layer, "scale", None), float))
def softmax_scale(model, path, layer):
    layer.scale *= 3
