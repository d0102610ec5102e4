"""A step neither reads from the device nor copies from the host. Meta tensors stand in for those of a GPU."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.models import make_augmented_batch, make_spec, make_trainer

_FUSED_OPTIMIZER_KERNELS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_"}


class _ForbidHostOperands(TorchDispatchMode):
    """A read of a meta tensor, or a shape that depends on its values, raises by itself. This adds uploads."""

    def __init__(self):
        super().__init__()
        self.optimizer_kernels = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{operator} takes a host tensor")
        if (name := operator.overloadpacket.__name__) in _FUSED_OPTIMIZER_KERNELS:
            self.optimizer_kernels.add(name)  # they work in place, and not all have a meta kernel
            return None
        return operator(*arguments, **keywords or {})


class _ForbidTensorsFromHostData(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            raise RuntimeError(f"{function.__name__} uploads host data")
        return function(*arguments, **keywords or {})


@pytest.fixture
def run_meta_step(monkeypatch):
    """Returns the names of the optimizer kernels that the step launched."""
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])

    def run(arch="yolov3-tiny", recipe="modern", loss_hook=None, **settings):
        trainer = make_trainer(make_spec(arch, recipe=recipe, width=1 / 32, image_size=64), device="meta", **settings)
        trainer.loss_scaler.is_enabled = True
        if loss_hook:
            trainer.loss.register_forward_hook(lambda module, inputs, terms: loss_hook(terms))
        batch = make_augmented_batch(5, 64, 3, 0, "meta")
        with _ForbidTensorsFromHostData(), _ForbidHostOperands() as mode:
            trainer.train_step(0, *batch)
        return mode.optimizer_kernels

    return run


@pytest.mark.parametrize(
    ("arch", "recipe", "optimizer", "expected_kernels"),
    [
        ("yolov3-spp", "modern", "muon", {"_fused_adamw_", "_fused_sgd_"}),
        ("yolov3-tiny", "per-scale", "adam", {"_fused_adam_"}),
        ("yolov3-tiny", "darknet", "nesterov", {"_fused_sgd_"}),
        ("yolov2", "darknet", "adamw", {"_fused_adamw_"}),
        ("yolov1", "darknet", "sgd", {"_fused_sgd_"}),
    ],
)
def test_step_with_real_optimizers_never_synchronizes(run_meta_step, arch, recipe, optimizer, expected_kernels):
    assert run_meta_step(arch, recipe, optimizer=optimizer, max_device_batch=3) == expected_kernels


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda terms: terms / terms.sum().item(), "item"),
        (lambda terms: terms[terms > 0], "nonzero"),
        (lambda terms: terms * torch.ones(4).to(terms.device), "host tensor"),
        (lambda terms: terms * terms.new_tensor([1, 2, 3, 4]), "host data"),
    ],
)
def test_synchronization_check_fails_on_a_planted_fault(run_meta_step, fault, message):
    with pytest.raises(RuntimeError, match=message):
        run_meta_step(loss_hook=fault)
