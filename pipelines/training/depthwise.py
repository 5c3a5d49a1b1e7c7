"""A fast backward pass for depthwise convolutions in bfloat16 on a CPU.

With a stride above 1 or a kernel larger than 3x3, oneDNN falls back to code that is up to 200
times slower than the forward pass. Both gradients can be expressed as forward convolutions instead.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.grad import conv2d_weight


def patch_depthwise_backward(module: nn.Module) -> None:
    """Give the affected convolutions in `module` the fast backward pass, in place."""
    for layer in module.modules():
        if type(layer) is nn.Conv2d and _needs_patch(layer):
            layer.__class__ = _DepthwiseConv


def _needs_patch(layer: nn.Conv2d) -> bool:
    size, stride = layer.kernel_size[0], layer.stride[0]
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    is_standard = geometry == ((size, size), (stride, stride), (size // 2, size // 2), (1, 1))
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels
    is_supported = size % 2 == 1 and layer.bias is None and layer.padding_mode == "zeros"
    return is_standard and is_depthwise and is_supported and (stride > 1 or size > 3)


class _DepthwiseConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _DepthwiseFunction.apply(input, self.weight, self.stride[0])


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return conv2d(x, weight, None, stride, weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, None]:
        (grad_output,) = grad_outputs
        x, weight = (saved.to(grad_output.dtype) for saved in ctx.saved_tensors)
        grad_input = _compute_grad_input(grad_output, x, weight, ctx.stride)
        return grad_input, _compute_grad_weight(grad_output, x, weight, ctx.stride), None


def _compute_grad_input(grad_output: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    dilated = torch.zeros_like(x)
    dilated[:, :, ::stride, ::stride] = grad_output
    return conv2d(dilated, weight.flip(2, 3), padding=weight.shape[-1] // 2, groups=len(weight))


def _compute_grad_weight(grad_output: Tensor, x: Tensor, weight: Tensor, stride: int) -> Tensor:
    channels, _, size, _ = weight.shape
    if size <= 3:
        return conv2d_weight(x, weight.shape, grad_output, stride, size // 2, groups=channels)
    # Fold the batch into the channels, and use each channel's output gradient as its kernel.
    folded = x.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
    kernels = grad_output.flatten(0, 1)[:, None]
    per_image = conv2d(folded, kernels, None, 1, size // 2, stride, len(kernels))
    return per_image[:, :, :size, :size].reshape(-1, *weight.shape).sum(0)
