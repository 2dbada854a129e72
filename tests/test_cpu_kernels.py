import pytest
import torch

from corellm.kernels.cpu import CpuKernels


@pytest.mark.parametrize("outputs", [8, 13, 48])
@pytest.mark.parametrize("rows", [1, 2, 7, 8, 128, 129])
def test_every_way_to_multiply_gives_the_product(rows, outputs):
    draw, kernels = torch.Generator().manual_seed(rows), CpuKernels()
    shapes = (rows, 40), (outputs, 20), (outputs,), (rows, outputs)
    wide, weight, bias, residual = (torch.randn(shape, generator=draw) for shape in shapes)
    x = wide[:, ::2]
    product = (x.double() @ weight.double().T).float()
    assert kernels.linear(x, weight).is_contiguous()
    torch.testing.assert_close(kernels.linear(x, weight, bias), product + bias)
    torch.testing.assert_close(kernels.add_product(residual.clone(), x, weight), product + residual)
