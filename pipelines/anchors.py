"""`anchors`: compare k-means anchors with the defaults, and visualize how the loss assigns them."""

import hashlib
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from pipelines.config.data import AnchorsConfig
from pipelines.config.result import CommandResult
from pipelines.data.dataset import Split
from pipelines.data.preparation.cache import prepare_dataset
from pipelines.runtime.command import run_as_command
from pipelines.runtime.console import format_table
from pipelines.storage import filesystem
from yolo_core.anchors import cluster_anchors, compute_mean_best_iou, select_anchors
from yolo_core.errors import UserError
from yolo_core.images import decode
from yolo_core.spec import ModelSpec

_PREFERRED_BOX_COUNT = 4  # an image with about this many boxes gives a legible visualization


class AnchorSet(BaseModel):
    sizes: list[tuple[float, float]]
    fit: float
    """The mean shape IoU of the training boxes with their best anchors."""


class LevelCounts(BaseModel):
    stride: int
    assigned: int
    ignored: int


class AnchorsResult(CommandResult):
    anchors: dict[str, AnchorSet]
    """`default`, `k_means` and, with --anchors, `given`."""
    used: str
    """The key of the set that training uses and that the visualization shows."""
    image: str
    """The name of the visualized training image."""
    levels: list[LevelCounts]
    picture: str
    """The URI of the visualization."""

    def format_summary(self) -> str:
        header = ["anchors", "fit", "width and height in pixels, in the format of `anchors:`"]
        rows = []
        for name, anchor_set in self.anchors.items():
            sizes = ", ".join(f"[{width:g}, {height:g}]" for width, height in anchor_set.sizes)
            rows.append([name, f"{anchor_set.fit:.3f}", f"[{sizes}]"])
        lines = format_table(header, rows, alignments="<<<")
        lines += ["", f"Training uses the {self.used} anchors. In {self.image}:"]
        for level in self.levels:
            lines.append(f"  stride {level.stride:2}: {level.assigned} assigned, {level.ignored} ignored")
        lines.append(f"Visualization: {self.picture}")
        return "\n".join(lines)


@run_as_command
def anchors(config: AnchorsConfig) -> AnchorsResult:
    """Fit anchors to the training split, and write a visualization of their assignment on one image."""
    filesystem.check_writable(config.storage)
    dataset = prepare_dataset(config)
    train_split = dataset.load_split("train")
    box_sizes = train_split.get_box_sizes(config.image_size)
    if not len(box_sizes):
        raise UserError("the training images have only crowd boxes, which are not used to fit anchors")
    image_index = _select_image(train_split, config.show)

    anchor_sets, used_name = _compute_anchor_sets(box_sizes, config)
    spec = ModelSpec(
        arch=config.arch,
        recipe=config.recipe,
        image_size=config.image_size,
        classes=dataset.manifest.classes,
        anchors=anchor_sets[used_name].tolist(),
    )
    level_counts, png = _visualize_assignment(spec, train_split, image_index, config.ignore_threshold)
    png_uri = f"{config.storage}/anchors/{config.arch}-{hashlib.sha256(png).hexdigest()[:8]}.png"
    filesystem.write_bytes(png_uri, png)
    return AnchorsResult(
        anchors={
            name: AnchorSet(sizes=anchor_sizes.tolist(), fit=compute_mean_best_iou(box_sizes, anchor_sizes))
            for name, anchor_sizes in anchor_sets.items()
        },
        used=used_name,
        image=train_split.image_names[image_index],
        levels=level_counts,
        picture=png_uri,
    )


def _select_image(split: Split, requested_name: str | None) -> int:
    """Return the index of the image whose path ends in `requested_name`, or by default of one with a few boxes."""
    if requested_name is None:
        count_differences = np.abs(split.box_counts - _PREFERRED_BOX_COUNT)
        return int(np.where(split.box_counts > 0, count_differences, np.inf).argmin())
    image_names = split.image_names
    for image_index, name in enumerate(image_names):
        if f"/{name}".endswith(f"/{requested_name}"):
            return image_index
    raise UserError(f"--show: no training image is named {requested_name}; a valid name is {image_names[0]}")


def _compute_anchor_sets(box_sizes: np.ndarray, config: AnchorsConfig) -> tuple[dict[str, np.ndarray], str]:
    """Return the (anchors, 2) sizes of each set by name, and the name of the set that training uses."""
    default_anchors = np.array(config.architecture.default_anchors, float)
    anchor_sets = {"default": default_anchors, "k_means": cluster_anchors(box_sizes, len(default_anchors))}
    if config.anchors:
        return anchor_sets | {"given": np.array(config.anchors)}, "given"
    uses_defaults = np.array_equal(select_anchors(box_sizes, default_anchors), default_anchors)
    return anchor_sets, "default" if uses_defaults else "k_means"


def _visualize_assignment(
    spec: ModelSpec, split: Split, image_index: int, ignore_threshold: float
) -> tuple[list[LevelCounts], bytes]:
    """Return the anchor counts of each level, and a PNG that shows those anchors."""
    # Imported here so that an invalid dataset fails before torch is loaded, which takes seconds.
    from yolo_core.visualization.anchors import compute_anchor_assignment, draw_anchor_assignment

    letterbox = spec.letterbox(*split.image_sizes[image_index].tolist())
    ground_truth = split.get_ground_truth(image_index)
    ground_truth = replace(ground_truth, boxes=letterbox.transform_boxes(ground_truth.boxes))
    levels = compute_anchor_assignment(spec, letterbox.padded_size, ground_truth, ignore_threshold)
    padded_image = letterbox.paint(decode(split.read_image(image_index)))
    level_counts = [
        LevelCounts(stride=level.stride, assigned=len(level.assigned_boxes), ignored=len(level.ignored_boxes))
        for level in levels
    ]
    return level_counts, draw_anchor_assignment(padded_image, ground_truth.boxes, levels)
