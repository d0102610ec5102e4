import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from yolo_core.settings import OptimizerSettings
from yolo_core.training.muon import Muon, compute_newton_schulz_transform
from yolo_core.training.optimizer import HybridOptimizer
from yolo_core.training.schedule import OptimizerSchedule

LEARNING_RATE = torch.tensor(0.02)


def append_batch_norm(conv):
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels))


@given(st.integers(1, 64), st.integers(2, 8), st.integers(-8, 4), st.integers(0, 99))
def test_newton_schulz_keeps_singular_vectors_and_equalizes_singular_values(row_count, aspect, exponent, seed):
    matrix = torch.randn(row_count, row_count * aspect, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)

    core = left.T @ compute_newton_schulz_transform((matrix @ matrix.T)[None])[0] @ matrix @ right.T

    assert torch.dist(core, core.diagonal().diag()) < 0.01
    assert core.diagonal().min() > 0.6 and core.diagonal().max() < 1.3


def test_muon_with_64_filters_equals_torch_muon():
    torch.manual_seed(0)
    conv = nn.Conv2d(16, 64, 3, bias=False).to(memory_format=torch.channels_last)
    optimizer = HybridOptimizer(
        append_batch_norm(conv),
        OptimizerSchedule(steps=9, optimizer="muon", learning_rate=0.02, weight_decay=0.1, warmup_steps=0),
    )
    initial = conv.weight.detach().flatten(1).clone()
    matrix = nn.Parameter(initial.clone())
    reference_optimizer = torch.optim.Muon(
        [matrix], 0.02, 0.1, momentum=0.9, nesterov=False, adjust_lr_fn="match_rms_adamw"
    )

    for _ in range(3):
        conv.weight.grad = torch.randn_like(conv.weight)
        matrix.grad = conv.weight.grad.flatten(1)
        optimizer.step(LEARNING_RATE, torch.tensor(False), None)
        reference_optimizer.step()

    assert torch.dist(conv.weight.flatten(1), matrix) < 0.03 * torch.dist(initial, matrix)  # torch's works in bf16


@pytest.mark.parametrize("shape", [(3, 16, 3), (1024, 8, 1), (24, 200, 1)])
def test_muon_descends_for_any_kernel_shape_and_ignores_a_zero_gradient(shape):
    conv = nn.Conv2d(*shape, bias=False).to(memory_format=torch.channels_last)
    optimizer = HybridOptimizer(
        append_batch_norm(conv),
        OptimizerSchedule(steps=9, optimizer="muon", learning_rate=0.02, weight_decay=0, warmup_steps=0),
    )
    initial = conv.weight.detach().clone()
    for gradient in (torch.zeros_like(initial), torch.randn_like(initial)):
        assert torch.equal(conv.weight, initial)
        conv.weight.grad = gradient
        optimizer.step(LEARNING_RATE, torch.tensor(False), None)
    assert torch.cosine_similarity((initial - conv.weight).flatten(), gradient.flatten(), dim=0) > 0.7


@pytest.mark.parametrize(("optimizer", "lr_multiplier"), [("muon", 0.1), ("adamw", 1)])
def test_pretrained_layers_use_the_default_lr_multiplier(optimizer, lr_multiplier):
    pretrained_layers = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8)).to(
        memory_format=torch.channels_last
    )
    initial, new_layers = copy.deepcopy(pretrained_layers), copy.deepcopy(pretrained_layers)
    for a, b in zip(pretrained_layers.parameters(), new_layers.parameters(), strict=True):
        a.grad = b.grad = torch.randn_like(a)

    schedule = OptimizerSchedule.from_settings(OptimizerSettings(optimizer=optimizer), total_steps=1)
    HybridOptimizer(nn.Sequential(pretrained_layers, new_layers), schedule, pretrained=pretrained_layers).step(
        LEARNING_RATE, torch.tensor(False), None
    )

    for before, a, b in zip(initial.parameters(), pretrained_layers.parameters(), new_layers.parameters(), strict=True):
        assert not torch.equal(b, before)
        torch.testing.assert_close(a - before, lr_multiplier * (b - before), rtol=1e-3, atol=1e-6)


def test_muon_state_dict_round_trip_gives_the_same_next_step():
    kernels = [nn.Parameter(torch.randn(8, 4, 3, 3)) for _ in range(2)]
    original, restored = (Muon([{"params": [kernel]}]) for kernel in kernels)
    kernels[0].grad = torch.randn_like(kernels[0])
    original.step()
    kernels[1].data.copy_(kernels[0])
    restored.load_state_dict(original.state_dict())

    kernels[0].grad = kernels[1].grad = torch.randn_like(kernels[0])
    original.step()
    restored.step()

    assert torch.equal(*kernels)
