import torch

from rdfml_ext.ops.norm_gradient import NormGradient


def test_its_first_and_second_derivatives_match_finite_differences():
    def gradients(grad, x, weight):
        variance, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0)
        return NormGradient.apply(grad, x, weight, mean, (variance + 0.1).rsqrt(), 0.1)

    shapes = (2, 2, 2, 3), (2, 2, 2, 3), (2,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(gradients, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(gradients, inputs)
