"""The Triton kernels against torch: on a GPU, in Triton's interpreter, and compiled for GPUs that are absent.

Triton chooses its interpreter on import, so each check runs in a process of its own.
"""

import copy
import importlib.util
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.models import make_augmented_batch, make_spec, make_trainer
from yolo_core import nms

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton exists only on Linux")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def run_check(monkeypatch):
    def run(check, device, *arguments, interpret=True):
        if device == "cuda":
            return check(0, device, *arguments)
        monkeypatch.setenv("TRITON_INTERPRET", str(int(interpret)))
        return torch.multiprocessing.spawn(check, (device, *arguments))

    return run


def import_fused_norm(path=None):
    path = path or importlib.util.find_spec("yolo_core.models.fused_norm").origin
    module_spec = importlib.util.spec_from_file_location("fused_norm_under_test", path)
    module_spec.loader.exec_module(module := importlib.util.module_from_spec(module_spec))
    return module


def plant_fault(directory, original, replacement):
    source = Path(importlib.util.find_spec("yolo_core.models.fused_norm").origin).read_text()
    assert original in source
    (path := directory / "faulty_norm.py").write_text(source.replace(original, replacement))
    return path


def _compare_norm_with_torch(_, device, path=None):
    fused_norm = import_fused_norm(path)
    fused_norm._MAX_PROGRAM_COUNT = 4  # so that each program takes several tiles
    torch.manual_seed(0)
    for shape, has_residual in [((2, 16, 3, 3), 0), ((3, 4, 37, 29), 1), ((2, 72, 13, 13), 0), ((1, 256, 5, 7), 1)]:
        norm = nn.BatchNorm2d(shape[1]).to(device)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        reference_norm = copy.deepcopy(norm).double()
        dy, *inputs = (3 * torch.randn(2 + has_residual, *shape, device=device) + 2).half()
        reference_inputs = [tensor.double().requires_grad_() for tensor in inputs]
        inputs = [tensor.requires_grad_() for tensor in inputs]

        y = fused_norm.normalize_and_activate(inputs[0], norm, 0.1, *inputs[1:])
        reference_y = F.leaky_relu(reference_norm(reference_inputs[0]), 0.1) + sum(reference_inputs[1:])
        gradients = torch.autograd.grad(y, [*inputs, *norm.parameters()], dy)
        references = torch.autograd.grad(reference_y, [*reference_inputs, *reference_norm.parameters()], dy.double())

        for actual, expected in zip((y, *gradients), (reference_y, *references), strict=True):
            assert (actual - expected).norm() < 1e-3 * expected.norm(), "differs from torch"
        tolerances = {"check_dtype": False, "rtol": 1e-5, "atol": 1e-5}
        torch.testing.assert_close(norm.state_dict(), reference_norm.state_dict(), **tolerances)


@pytest.mark.parametrize("device", DEVICES)
def test_fused_norm_equals_batch_norm_and_leaky_relu(run_check, device):
    run_check(_compare_norm_with_torch, device)


def test_comparison_fails_if_the_gradient_lacks_a_term(run_check, tmp_path):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="differs from torch"):
        run_check(_compare_norm_with_torch, "cpu", plant_fault(tmp_path, "gradient - mean_term", "gradient"))


def _compare_nms_with_torchvision(_, device):
    generator = torch.Generator().manual_seed(0)
    for box_count, min_score, box_voting in [(50, 0.001, False), (1200, 0.001, True), (1200, 0.9, True)]:
        corners = torch.rand(2, box_count, 2, generator=generator) * 200
        boxes = torch.cat([corners, corners + 10 + torch.rand(corners.shape, generator=generator) * 60], dim=2)
        scores = (torch.randperm(2 * box_count * 3, generator=generator) / (box_count * 6)).view(2, box_count, 3)
        scores[1] *= 0.5  # at a min_score of 0.9, this image has no detections
        spec = make_spec("yolov3", box_voting=box_voting)

        rows = nms._suppress_batch(boxes.to(device), scores.to(device), spec, min_score).cpu()

        for actual, expected in zip(rows, nms.run_nms(boxes, scores, spec, min_score), strict=True):
            torch.testing.assert_close(actual[: len(expected)], expected, rtol=1e-5, atol=1e-4)
            assert (actual[len(expected) :] == -1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_batched_nms_equals_torchvisions(run_check, device):
    run_check(_compare_nms_with_torchvision, device)


def _compile_kernels(_, device, path=None):
    """Call the wrappers with a stub driver, so that Triton specializes and compiles each launch but runs none."""
    import triton
    from triton.backends.compiler import GPUTarget

    fused_norm, binaries, run_kernel = import_fused_norm(path), set(), triton.JITFunction.run

    def compile_kernel(kernel, *arguments, warmup, **options):
        compiled = run_kernel(kernel, *arguments, warmup=True, **options)
        binaries.add((compiled.name, compiled.metadata.target.arch, compiled.asm["cubin"]))

    triton.JITFunction.run = compile_kernel
    for capability in (80, 90):
        driver = mock.Mock()
        driver.get_current_device.return_value = capability  # Triton caches kernels by device
        driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(driver)
        x = torch.zeros(2, 64, 8, 8, dtype=torch.bfloat16, requires_grad=True)
        for residual in (None, x):
            fused_norm.normalize_and_activate(x, nn.BatchNorm2d(64), 0.1, residual).backward(x.detach())
        nms._suppress_batch(torch.zeros(1, 1000, 4), torch.zeros(1, 1000, 3), make_spec("yolov3"), 0.1)
    assert len(binaries) == 2 * 6  # five kernels, one of them with and without a residual


def test_kernels_compile_for_ampere_and_hopper(run_check):
    run_check(_compile_kernels, "cpu", interpret=False)


def test_compilation_fails_if_a_loop_variable_changes_shape(run_check, tmp_path):
    """The interpreter accepts this fault."""
    path = plant_fault(
        tmp_path, "value_sum, square_sum = tl.zeros((ROWS, COLUMNS), tl.float32)", "value_sum, square_sum = 0.0"
    )
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="CompilationError"):
        run_check(_compile_kernels, "cpu", path, interpret=False)


@pytest.mark.gpu
def test_batched_nms_does_not_synchronize():
    boxes, scores = torch.rand(4, 500, 4, device="cuda").cumsum(2), torch.rand(4, 500, 3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = nms._suppress_batch(boxes, scores, make_spec("yolov3", box_voting=True), 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rows.shape == (4, nms.MAX_DETECTIONS, 6)


@pytest.mark.gpu
def test_fused_network_gradient_is_as_near_to_fp32_as_the_unfused_one():
    spec, gradients = make_spec("yolov3", recipe="modern", width=1 / 4), []
    images, targets, augmentation = make_augmented_batch(5, 256, 8, 0, "cuda")
    for precision, is_fused in [("fp32", False), ("fp16", False), ("fp16", True)]:
        trainer = make_trainer(spec, device="cuda", precision=precision, fused_norm=is_fused, cuda_graphs=False)
        assert trainer.options.fused_norm == is_fused
        trainer.loss_scaler.scale.fill_(16)
        trainer.forward_backward(images, targets, torch.zeros((), device="cuda"), augmentation)
        gradients.append(torch.cat(trainer._gradients.buffers))
    unfused_error, fused_error = ((other - gradients[0]).norm() for other in gradients[1:])
    assert fused_error < 1.3 * unfused_error
