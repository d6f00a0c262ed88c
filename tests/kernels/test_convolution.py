"""The convolutions give PyTorch's results, whichever type and groups they run in."""

import pytest
import torch

from ssg2_kernels import convolution

from .layouts import channels_last, contiguous


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("rank", "outputs", "options"),
    [
        (2, 48, {"groups": 12, "bias": False}),
        (2, 24, {"groups": 6}),
        (2, 24, {"groups": 24, "stride": 2}),
        (3, 48, {"groups": 12}),
        (3, 24, {"groups": 3, "bias": False}),
    ],
)
def test_results_and_gradients(rank, outputs, options, dtype, layout):
    torch.manual_seed(0)
    layer = getattr(convolution, f"Conv{rank}d")(24, outputs, 3, **options)
    x = layout(torch.randn(2, 24, *[2, 7, 9][-rank:])).requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        out = layer(x)
    plain = layer._conv_forward(x, layer.weight, layer.bias)
    assert out.dtype == dtype and (out.stride(1) == 1) == (layout is channels_last)
    upstream, leaves = torch.randn(out.shape).to(dtype), [x, *layer.parameters()]
    ours, theirs = ([y, *torch.autograd.grad(y, leaves, upstream)] for y in (out, plain))
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm()
