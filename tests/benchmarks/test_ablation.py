import pkgutil

import pytest

from benchmarks.ablation import ABLATIONS, SPEEDUP_PATCHES
from pipelines.config.training import TrainConfig

PATCH_TARGETS = sorted({target for ablation in ABLATIONS.values() for target in ablation.patches} | {*SPEEDUP_PATCHES})


@pytest.mark.parametrize("target", PATCH_TARGETS)
def test_patch_target_resolves(target):
    owner_name, _, attribute_name = target.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner_name), attribute_name)


@pytest.mark.parametrize("name", [name for name, ablation in ABLATIONS.items() if ablation.settings])
def test_ablation_settings_are_valid_and_differ_from_defaults(name):
    config = TrainConfig(data="unused")
    assert config.with_changes(**ABLATIONS[name].settings).to_redacted_dict() != config.to_redacted_dict()
