"""Which fast paths a training step takes: the settings, as far as the device and the network allow them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from yolo_core import devices
from yolo_core.settings import OptimizerSettings


@dataclass(frozen=True)
class StepOptions:
    dtype: torch.dtype
    compile: bool
    cuda_graphs: bool
    fused_norm: bool

    @classmethod
    def from_settings(cls, settings: OptimizerSettings, network: nn.Module, device: torch.device) -> Self:
        dtype = devices.select_dtype(device, settings.precision)
        # Synchronized batch norm has collectives inside the forward pass, which neither fast path covers.
        has_local_norm = not any(isinstance(module, nn.SyncBatchNorm) for module in network.modules())
        can_fuse = has_local_norm and dtype != torch.float32 and not settings.compile
        return cls(
            dtype,
            settings.compile,
            cuda_graphs=settings.cuda_graphs and has_local_norm and devices.supports_graphs(device),
            fused_norm=settings.fused_norm and can_fuse and devices.supports_triton(device),
        )

    def describe_path(self, device: torch.device, *, is_memory_limited: bool) -> str:
        is_active = {
            "Winograd": device.type == "cpu" and self.dtype == torch.float32 and not self.compile,
            "compiled": self.compile,
            "CUDA graphs": self.cuda_graphs and not is_memory_limited,
            "eager (too little free memory for CUDA graphs)": is_memory_limited,
            "eager": device.type == "cuda" and not self.cuda_graphs,
            "fused norm": self.fused_norm,
        }
        dtype_name = str(self.dtype).removeprefix("torch.")
        return ", ".join([dtype_name, "channels-last", *(name for name in is_active if is_active[name])])
