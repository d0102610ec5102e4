"""Builders of model files."""

import torch

from tests.support.models import make_spec
from yolo_core.model_file import ModelFile
from yolo_core.models import build_network


def make_untrained_model(arch, **fields):
    """Return a narrow model with calibrated batch-norm statistics, so that its outputs depend on its input."""
    spec = make_spec(arch, **{"width": 0.0625, "image_size": 128} | fields)
    torch.manual_seed(0)
    network = build_network(spec)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network(torch.rand(4, 3, spec.image_size, spec.image_size))
    return ModelFile(spec, network.state_dict())
