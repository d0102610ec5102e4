"""What a device supports, and moving batches onto it."""

import contextlib
import functools
import subprocess
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from yolo_core.iterators import prefetch_in_thread

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def select_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """`auto` selects 16 bits only where the hardware has them: emulated, they are slower than 32."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
    """`torch.autocast`, which also accepts float32."""
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextlib.contextmanager
def disable_cudnn_search() -> Iterator[None]:
    """Within the block, cuDNN picks the kernels for a new shape by its heuristics, without timing them."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def supports_triton(device: torch.device) -> bool:
    """Triton needs a GPU from Ampere on, a C compiler and Python's headers."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        return triton.runtime.driver.active.is_active()  # this builds its C extension
    except (ImportError, RuntimeError, AssertionError, subprocess.CalledProcessError):
        return False


def compile_static[T](function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compile`, with one whole graph for each image size."""
    torch._dynamo.config.recompile_limit = 64  # the default is 8, and multi-scale training has 10 sizes
    return torch.compile(function, fullgraph=True, dynamic=False)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device without synchronizing."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def preprocess_batch(images: Tensor, device: torch.device) -> Tensor:
    """From (B, H, W, 3) uint8 on the host to (B, 3, H, W) float32 in 0..1 on the device, channels last."""
    return copy_to_device(images, device).permute(0, 3, 1, 2) / 255


def prefetch_to_device[T](batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """Nested tuples of tensors, each copied to the device while it works on the previous one."""
    if device.type != "cuda":
        yield from prefetch_in_thread(batches)
        return
    copy_stream, compute_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy_tensor(tensor: Tensor) -> Tensor:
        device_tensor = copy_to_device(tensor, copy_stream.device)
        device_tensor.record_stream(compute_stream)  # or its memory could be reused while a step still reads it
        return device_tensor

    def copy_batch(batch: T) -> tuple[T, torch.cuda.Event]:
        torch.cuda.set_device(copy_stream.device)  # a new thread starts on GPU 0, where pinning would create a context
        with torch.cuda.stream(copy_stream):
            return tree_map_only(Tensor, copy_tensor, batch), copy_stream.record_event()

    for batch, copied_event in prefetch_in_thread(map(copy_batch, batches)):
        compute_stream.wait_event(copied_event)
        yield batch
