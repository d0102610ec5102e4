"""A convolution that pads its channels for tensor cores."""

from torch import Tensor, nn
from torch.nn import functional as F

_CHANNEL_ALIGNMENT = 8  # tensor cores require 16-bit channel counts to be multiples of 8


class AlignedConv2d(nn.Conv2d):
    """On a GPU, zero-pads unaligned channel counts, as in the first and last layers. Stored weights are unpadded."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and (self.in_channels % _CHANNEL_ALIGNMENT or self.out_channels % _CHANNEL_ALIGNMENT):
            return self.convolve_padded(x)
        return super().forward(x)

    def convolve_padded(self, x: Tensor) -> Tensor:
        input_padding = -self.in_channels % _CHANNEL_ALIGNMENT
        output_padding = -self.out_channels % _CHANNEL_ALIGNMENT
        # Padding the NHWC views keeps the results in the channels-last memory format.
        if input_padding:
            x = F.pad(x.permute(0, 2, 3, 1), (0, input_padding)).permute(0, 3, 1, 2)
        weight = F.pad(self.weight.permute(0, 2, 3, 1), (0, input_padding, 0, 0, 0, 0, 0, output_padding))
        bias = None if self.bias is None else F.pad(self.bias, (0, output_padding))
        padded_output = F.conv2d(x, weight.permute(0, 3, 1, 2), bias, self.stride, self.padding)
        return padded_output[:, : self.out_channels]
