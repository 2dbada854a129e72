"""The C and Triton products, against a float64 product with the matrix that torch decodes."""

import platform
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from corellm.layers import Routes
from corellm_quantization._kernels import native
from corellm_quantization._kernels.base import Product
from corellm_quantization._layout import Code, Packed, spread_nibbles

ON_GPU = torch.cuda.is_available()
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {F32: 1e-4, F16: 1e-2, BF16: 6e-2}
TRITON = [pytest.mark.gpu] if ON_GPU else []
BUILDS = [("native", F32), ("native", BF16), pytest.param(("triton", F32), marks=TRITON)]
BUILDS += [pytest.param(("triton", dtype), marks=pytest.mark.gpu) for dtype in (BF16, F16)]
if platform.machine() == "x86_64":  # vectors of 8 and of 4 lanes
    BUILDS += [("haswell", BF16), ("x86-64", F32)]
# Each is a kind of code, a group's size, the inputs, and whether there are zeros or byte scales.
LAYOUTS = [
    (Code.INT4, 128, 256, False),
    (Code.INT4, 48, 144, True),
    (Code.TABLE4, 64, 320, False),
    (Code.TABLE4, 16, 48, True),
    (Code.INT8, 80, 80, False),
    (Code.INT8, 32, 288, True),
    (Code.FP8, 128, 384, False),
]
LAYOUTS += [(Code.INT4, 128, 4096, True), (Code.FP8, 4096, 4096, False)] * ON_GPU
pytestmark = [
    pytest.mark.filterwarnings("ignore:::triton"),
    pytest.mark.usefixtures("boolean_masks"),
]


def random_matrix(outputs, code, group, inputs, has_more, device):
    shape, more = (outputs, inputs // group), {}
    codes = torch.randint(256, (outputs, inputs // code.per_byte), dtype=torch.uint8)
    if code == Code.FP8:
        codes[codes & 127 == 127] = 1  # the smallest value in place of each NaN
    largest = {Code.INT4: 8, Code.TABLE4: 2, Code.INT8: 128, Code.FP8: 200}[code]
    scales = (torch.rand(shape) + 0.5) / largest / inputs**0.5
    if code == Code.TABLE4:
        more["table"] = torch.randn(16)
        if has_more:
            more |= {"scale_table": torch.rand(256), "factors": scales[:, 0].clone()}
            scales = torch.randint(256, shape, dtype=torch.uint8)
    elif has_more:
        low, high = (0, 16) if code == Code.INT4 else (-128, 128)
        more["zeros"] = torch.randint(low, high, shape, dtype=torch.int8)
    more = {name: tensor.to(device) for name, tensor in more.items()}
    return Packed(code, group, codes.to(device), scales.to(device), **more)


def for_gpu(packed):
    codes = spread_nibbles(packed.codes) if packed.code.per_byte == 2 else packed.codes
    zeros = None if packed.zeros is None else packed.zeros.float()
    laid_out = replace(packed, codes=codes, zeros=zeros)
    assert laid_out.dequantize().equal(packed.dequantize())
    return laid_out


class Build:
    def __init__(self, target, dtype):
        self.target, self.dtype = target, dtype
        self.device = "cuda" if target == "triton" and ON_GPU else "cpu"
        torch.manual_seed(0)

    def product(self, packed, deterministic=False, rounds_inputs=False):
        if self.target == "triton":
            cuda = pytest.importorskip("corellm_quantization._kernels.cuda")
            return cuda.CudaProduct(for_gpu(packed), self.dtype, deterministic, rounds_inputs)
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CC", "cc" if self.target == "native" else f"cc -march={self.target}")
            library = native.library(self.dtype)
        return native.NativeProduct(packed, self.dtype, deterministic, library)

    def normal(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def routes(self, experts, count):
        if self.target != "triton":
            return Routes(experts, count)
        return pytest.importorskip("corellm.kernels.triton_routing").routes(experts, count)

    def check(self, found, expected, tolerance=0):
        tolerance = max(tolerance, TOLERANCE[self.dtype])
        torch.testing.assert_close(
            found.double(), expected.double(), atol=tolerance, rtol=tolerance
        )


@pytest.fixture(params=BUILDS, ids=str)
def build(request):
    return Build(*request.param)


def silu_gate(y):
    gate, up = y.chunk(2, dim=1)
    return F.silu(gate) * up


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_products(build, layout):
    packed = random_matrix(22, *layout, build.device)
    product, matrix = build.product(packed), packed.dequantize()
    torch.testing.assert_close(product.dequantize(), matrix.to(build.dtype))
    for rows in (1, 5, 70, *[13, 40, 300] * ON_GPU):
        x, bias = build.normal(rows, layout[2]), build.normal(22)
        exact, out = x.double() @ matrix.double().T, build.normal(rows, 22)
        expected = out + exact + bias
        product.run(x, out, bias, None, gated=False, adds=True)
        build.check(out, expected)
        norm = (build.normal(layout[2]), 0.1) if product.fuses_norm(rows) else None
        if norm:
            exact = F.rms_norm(x.double(), x.shape[1:], norm[0].double(), 0.1) @ matrix.double().T
        product.run(x, out := build.normal(rows, 11), None, norm, gated=True, adds=False)
        build.check(out, silu_gate(exact))


@pytest.mark.parametrize("layout", LAYOUTS[1::2] + LAYOUTS[6:7], ids=str)
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts(build, layout, tokens):
    packed = random_matrix(3 * 20, *layout, build.device)
    x, experts = (
        build.normal(tokens, layout[2]),
        torch.arange(4 * tokens, device=build.device) % 5 - 1,
    )
    is_own, stack = (experts >= 0) & (experts < 3), packed.dequantize().double().view(3, 20, -1)
    rows = x.double().repeat_interleave(4, dim=0)[is_own]
    expected = silu_gate(torch.einsum("pi,poi->po", rows, stack[experts[is_own]]))
    for product in (build.product(packed), Product(packed, build.dtype)):
        build.check(product.run_routed(x, build.routes(experts, 3), gated=True)[is_own], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        (Code.INT4, 128, True),
        (Code.TABLE4, 32, True),
        (Code.FP8, 128, False),
        (Code.FP8, 2048, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("outputs", [2056, 24576])
def test_every_cut_of_a_large_matrix(layout, outputs):
    """Only so many programs show the races between one step's product and the next one's loads."""
    build, (code, group, has_more) = Build("triton", BF16), layout
    packed = random_matrix(outputs, code, group, 2048, has_more, build.device)
    product, matrix = build.product(packed, rounds_inputs=True), packed.dequantize()
    for rows in (1, 7, 30, 60, 120, 250, 700):
        x, out = build.normal(rows, 2048), build.normal(rows, outputs)
        expected = x.float() @ matrix.T + out
        product.run(x, out, None, None, gated=False, adds=True)
        most = 0.04 if product.fuses_norm(rows) else 0.01  # Those round their activations too.
        assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < most


@pytest.mark.gpu
def test_rows_that_are_left_to_cublas():
    build = Build("triton", BF16)
    packed = random_matrix(272, Code.FP8, 128, 384, False, build.device)
    packed.scales.mul_(4 ** torch.rand_like(packed.scales))
    product, matrix = build.product(packed, rounds_inputs=True), packed.dequantize()
    x, bias, residual = build.normal(1001, 384), build.normal(272), build.normal(1001, 272)
    x *= 2.0 ** torch.randint(-2, 3, (1001, 3), device=x.device).repeat_interleave(128, 1)
    exact = x.float() @ matrix.T
    for found in (
        product.linear(x, bias, None) - bias,
        product.add_to(residual.clone(), x) - residual,
    ):
        assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.04


def test_a_deterministic_result_does_not_depend_on_the_batch(build):
    if build.target == "triton" and not ON_GPU:
        pytest.skip("Triton's interpreter leaves the order of a sum to BLAS")
    product = build.product(random_matrix(20, *LAYOUTS[0], build.device), deterministic=True)
    x, alone, together = build.normal(70, 256), build.normal(1, 20), build.normal(70, 20)
    product.run(x[66:67], alone, None, None, gated=False, adds=False)
    product.run(x, together, None, None, gated=False, adds=False)
    assert alone.equal(together[66:67])


@pytest.mark.parametrize("code", [pytest.param(c, marks=TRITON) for c in (Code.FP8, Code.INT8)])
@pytest.mark.parametrize("group", [128, 256])
def test_many_rows_in_8_bit_arithmetic(code, group):
    """Activations that 8 bits hold exactly give the exact result, however their sizes differ."""
    if ON_GPU and code == Code.FP8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 arithmetic")
    build = Build("triton", F16)
    packed = random_matrix(40, code, group, 256, False, build.device)
    product, matrix = build.product(packed, rounds_inputs=True), packed.dequantize().double()
    x = torch.randint(-15, 16, (150, 2, 128)) * (16.0 if code == Code.FP8 else 8.0)
    x[:, :, 0] = 448 if code == Code.FP8 else 127
    x = (x * 2.0 ** torch.randint(-10, -6, (150, 2, 1))).view(150, 256).to(build.device, F16)
    out, experts = build.normal(150, 40), torch.arange(150, device=build.device) % 2
    product.run(x, out, None, None, gated=False, adds=False)
    build.check(out, exact := x.double() @ matrix.T)
    own = exact.view(150, 2, 20)[torch.arange(150), experts]
    build.check(product.run_routed(x, build.routes(experts, 2), gated=True), silu_gate(own))

    x = build.normal(150, 256)
    x[3, 200] = torch.nan
    product.run(x, out, None, None, gated=False, adds=False)
    exact = x.double() @ matrix.T
    assert out.isnan().equal(exact.isnan())
    most = 0.04 if ON_GPU else 0.08  # The interpreter rounds some values to FP8 wrongly.
    assert 2e-3 < (out - exact).nan_to_num().norm() / exact.nan_to_num().norm() < most
