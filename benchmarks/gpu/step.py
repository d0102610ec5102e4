"""Times the whole training step, from uint8 pixels on the device to the EMA, with each combination of switches."""

import argparse
import functools
import gc
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.utils._pytree import tree_map

from benchmarks.gpu.protocol import report_row, wait_for_turn
from yolo_core import devices
from yolo_core.architectures import get_architecture
from yolo_core.losses import build_loss
from yolo_core.losses.targets import Targets
from yolo_core.models import build_network
from yolo_core.settings import AugmentSettings, LossSettings, OptimizerSettings
from yolo_core.spec import ModelSpec
from yolo_core.structures import GroundTruth
from yolo_core.training.augmentation import (
    AugmentationParams,
    sample_augmentation,
)
from yolo_core.training.plan import get_multi_scale_sizes
from yolo_core.training.schedule import OptimizerSchedule
from yolo_core.training.trainer import Trainer

VARIANTS = {
    "eager": {"cuda_graphs": False, "fused_norm": False},
    "graphs": {"cuda_graphs": True, "fused_norm": False},
    "fused": {"cuda_graphs": False, "fused_norm": True},
    "both": {"cuda_graphs": True, "fused_norm": True},
    "compile": {"cuda_graphs": True, "compile": True},
    "bare": {"cuda_graphs": True, "fused_norm": True},
}
_CLASS_COUNT, _BOXES_PER_IMAGE = 80, 7  # as in COCO
_TIMED_STEP_COUNT = 20


def build_trainer(arch: str, image_size: int, batch_size: int, **switches: object) -> Trainer:
    classes = list(map(str, range(_CLASS_COUNT)))
    spec = ModelSpec(
        arch=arch,
        classes=classes,
        image_size=image_size,
        recipe="modern",
        anchors=get_architecture(arch).default_anchors,
    )
    settings, device = OptimizerSettings(**switches), devices.get_default_device()
    with device:
        network = build_network(spec)
    return Trainer(
        network,
        build_loss(spec, LossSettings()),
        OptimizerSchedule.from_settings(settings, 10_000),
        settings,
        batch_size,
        device,
    )


@functools.cache
def generate_batch(
    batch_size: int, image_size: int, *, coarse: bool
) -> tuple[torch.Tensor, Targets, AugmentationParams]:
    rng, device = np.random.default_rng(0), devices.get_default_device()
    corners = np.sort(rng.uniform(0, image_size, (batch_size, _BOXES_PER_IMAGE, 2, 2)), axis=2)
    ground_truths = [
        GroundTruth.from_boxes(boxes, rng.integers(_CLASS_COUNT, size=_BOXES_PER_IMAGE)) for boxes in corners
    ]
    content_boxes = np.tile([0, 0, image_size, image_size], (batch_size, 1))
    augmentation, ground_truths = sample_augmentation(ground_truths, content_boxes, image_size, AugmentSettings(), rng)
    images = torch.randint(256, (batch_size, image_size, image_size, 3), dtype=torch.uint8, device=device)
    return tree_map(
        lambda tensor: tensor.to(device),
        (images, Targets.from_ground_truths(ground_truths, coarse=coarse), augmentation),
    )


def build_step(variant: str, trainer: Trainer) -> Callable[[int], object]:
    """A function that runs one step at an image size. `bare` is forward, backward and fused SGD on a dummy loss."""
    get_batch = functools.partial(generate_batch, trainer.global_batch_size, coarse=trainer.options.cuda_graphs)
    if variant != "bare":
        return lambda image_size: trainer.train_step(1, *get_batch(image_size))
    optimizer = torch.optim.SGD(trainer.network.parameters(), momentum=0.9, fused=True)

    def run_bare_step(images: torch.Tensor) -> None:
        optimizer.zero_grad()
        with devices.autocast(trainer.device, trainer.options.dtype):
            loss = sum(output.float().square().mean() for output in trainer.network(images))
        loss.backward()
        optimizer.step()

    get_images = functools.cache(
        lambda image_size: devices.preprocess_batch(get_batch(image_size)[0].cpu(), trainer.device)
    )
    bare_step = trainer._graph_if_enabled(run_bare_step)
    return lambda image_size: bare_step(get_images(image_size))


def time_steps(run_step: Callable[[int], object], image_sizes: Sequence[int]) -> float:
    started = time.perf_counter()
    for image_size in image_sizes:
        run_step(image_size)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True)
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--batch-sizes", type=int, nargs="+", required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, required=True)
    parser.add_argument("--scales", nargs="+", choices=["fixed", "multi-scale"], default=["fixed", "multi-scale"])
    arguments = parser.parse_args()

    sizes_by_scale = {"fixed": [arguments.image_size], "multi-scale": get_multi_scale_sizes(arguments.image_size)[::-1]}
    for batch_size in arguments.batch_sizes:
        for variant in arguments.variants:
            run_step = build_step(
                variant, build_trainer(arguments.arch, arguments.image_size, batch_size, **VARIANTS[variant])
            )
            for scale in arguments.scales:
                image_sizes = sizes_by_scale[scale]
                warm_up_seconds = time_steps(run_step, [*image_sizes] * 2)
                wait_for_turn()
                timed_sizes = [*image_sizes] * (_TIMED_STEP_COUNT // len(image_sizes))
                # Images are counted by their pixels, as if each had the base size.
                image_count = batch_size * sum((size / arguments.image_size) ** 2 for size in timed_sizes)
                metrics = {"images/s": image_count / time_steps(run_step, timed_sizes), "warm-up, s": warm_up_seconds}
                report_row(f"step {batch_size} {scale} {variant}", **metrics)
            del run_step
            gc.collect()
            if torch.cuda.is_available():
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
