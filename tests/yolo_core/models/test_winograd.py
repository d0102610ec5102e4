import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import make_spec
from yolo_core.models import build_network, winograd


def assert_relative_error_below(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


@given(
    batch_size=st.integers(1, 4),
    in_channels=st.integers(1, 4),
    out_channels=st.integers(1, 4),
    height=st.integers(1, 14),
    width=st.integers(1, 14),
    has_bias=st.booleans(),
)
def test_winograd_conv2d_matches_direct_convolution(batch_size, in_channels, out_channels, height, width, has_bias):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=has_bias)
    x = torch.randn(batch_size, in_channels, height, width, requires_grad=True)
    grad_output = torch.randn(batch_size, out_channels, height, width)

    outputs = winograd.winograd_conv2d(x, conv.weight, conv.bias), conv(x)
    gradients = [torch.autograd.grad(output, [x, *conv.parameters()], grad_output) for output in outputs]

    for actual, expected in [outputs, *zip(*gradients, strict=True)]:
        assert_relative_error_below(actual, expected, 1e-4)


def test_network_in_fp32_on_cpu_uses_winograd(monkeypatch):
    torch.manual_seed(0)
    network, images = build_network(make_spec("yolov3-tiny")), torch.rand(4, 3, 160, 160)

    winograd_output = network(images)[0]
    monkeypatch.setattr(winograd, "should_use_winograd", lambda conv, x: False)
    direct_output = network(images)[0]

    assert_relative_error_below(winograd_output, direct_output, 1e-5)
    assert not torch.equal(winograd_output, direct_output)
