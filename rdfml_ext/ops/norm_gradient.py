"""The gradient of BatchNorm in training, with a short derivative of its own, as MAML needs.

PyTorch's formula for that derivative makes some thirty temporary maps, and this one makes six.
"""

from typing import Any

import torch
from torch import Tensor

_PIXELS = 0, 2, 3


def _mean(images: Tensor) -> Tensor:
    return images.mean(_PIXELS, keepdim=True)


class NormGradient(torch.autograd.Function):
    """Gives the gradients of `x`, the weight and the bias. `mean` and `inverse_std` are of `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        eps: float,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(grad, x, weight, mean, inverse_std)
        ctx.eps = eps
        return torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, inverse_std, True, eps, [True] * 3
        )

    @staticmethod
    def backward(
        ctx: Any, like_x: Tensor, like_weight: Tensor, like_bias: Tensor
    ) -> tuple[Tensor | None, ...]:
        """With z the normalised input, g `grad`, u `like_x`, and E a channel's mean, this derives

        count * (scale * (E[ug] - E[u] E[g] - E[uz] E[gz]) + like_weight E[gz] + like_bias E[g]).
        """
        g, x, *per_channel = ctx.saved_tensors
        weight, mean, inverse_std, like_weight, like_bias = (
            values.view(1, -1, 1, 1) for values in (*per_channel, like_weight, like_bias)
        )
        g, x, u = (images.to(mean.dtype) for images in (g, x, like_x))
        if torch.is_grad_enabled():  # A third derivative must see that these depend on x.
            variance, mean = torch.var_mean(x, _PIXELS, correction=0, keepdim=True)
            inverse_std = (variance + ctx.eps).rsqrt()
        z = (x - mean).mul_(inverse_std)
        mean_g, mean_u = _mean(g), _mean(u)
        mean_gz, mean_uz = _mean(g * z), _mean(u * z)
        covariance = _mean(u * g) - mean_u * mean_g - mean_uz * mean_gz
        scale = weight * inverse_std

        # The derivative by z is `of_g * g + of_u * u`.
        of_g = like_weight - scale * mean_uz
        of_u = -scale * mean_gz
        grad_g = torch.addcmul(like_bias - scale * mean_u, z, of_g).addcmul_(u, scale)
        # Normalising removes that derivative's mean and its part along z.
        along_z = of_g * mean_gz + of_u * mean_uz + scale * covariance
        offset = of_g * mean_g + of_u * mean_u
        grad_x = torch.addcmul(-inverse_std * offset, g, inverse_std * of_g)
        grad_x.addcmul_(u, inverse_std * of_u).addcmul_(z, -inverse_std * along_z)
        grad_weight = x.numel() // x.shape[1] * inverse_std * covariance
        return grad_g, grad_x, grad_weight.view(-1), None, None, None
