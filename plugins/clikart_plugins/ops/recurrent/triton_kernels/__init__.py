"""The Triton kernels. They are imported when needed, since CPU builds of torch have no Triton."""

from clikart_plugins.ops.recurrent.triton_kernels.convolution import convolve
from clikart_plugins.ops.recurrent.triton_kernels.linear_attention import decode, prefill, prepare
from clikart_plugins.ops.recurrent.triton_kernels.selective_scan import scan_decode, scan_prefill

__all__ = ["convolve", "decode", "prefill", "prepare", "scan_decode", "scan_prefill"]
