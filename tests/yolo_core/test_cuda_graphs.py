"""Replayed steps equal eager steps: as CUDA graphs on a GPU, and as `make_fx` traces on a CPU."""

import numpy as np
import pytest
import torch
from torch import distributed
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.models import SPEC, make_augmented_batch, make_spec, make_trainer
from yolo_core import cuda_graphs
from yolo_core.detector import Detector
from yolo_core.errors import UserError
from yolo_core.models import build_network
from yolo_core.training import gradient_buckets
from yolo_core.training.ema import ModelEma
from yolo_core.training.trainer import Trainer

STEP_COUNT, UNFREEZE_STEP, OVERFLOW_STEP = 14, 3, 11
CASES = [
    ("yolov3-tiny", {"precision": "bf16"}),
    ("yolov3-tiny", {"precision": "fp16", "optimizer": "nesterov", "max_device_batch": 3}),
    ("yolov2", {"optimizer": "adam"}),
    ("yolov1", {"optimizer": "sgd", "learning_rate": 1e-4}),
]


def make_small_spec(arch, **changes):
    recipe = "modern" if arch.startswith("yolov3") else "darknet"
    return make_spec(arch, **{"recipe": recipe, "width": 1 / 32, "image_size": 128} | changes)


def run_steps(trainer, spec, *, batch_size=5, seed=0):
    """Through two image sizes, two box capacities, an overflow and the unfreezing of the backbone."""
    losses = []
    for step in range(STEP_COUNT):
        image_size = 128 if spec.arch == "yolov1" or step % 3 else 96
        box_count = 40 if (step + seed) % 3 == 2 else 3
        images, targets, augmentation = make_augmented_batch(
            batch_size, image_size, box_count, step + seed, trainer.device
        )
        augmentation.color_matrix.mul_(torch.nan if step == OVERFLOW_STEP else 1)
        torch.manual_seed(step)  # for dropout
        trainer.freeze_backbone(step < UNFREEZE_STEP)
        losses.append(trainer.train_step(step, images, targets, augmentation))
    return {"losses": torch.stack(losses)} | get_state(trainer)


def get_state(trainer):
    skipped_steps = {"skipped_steps": trainer.consecutive_skipped_steps}
    return trainer.state_dict() | trainer.ema.network.state_dict(prefix="ema/") | skipped_steps


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def _make_deterministic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr("yolo_core.losses.yolov2.ANCHOR_PRIOR_IMAGE_COUNT", 45)  # YOLOv2's loss changes during the run


@pytest.fixture
def compare_trace_with_eager(monkeypatch):
    """Like a CUDA graph, a trace keeps Python values as constants, and refers to tensors by identity."""

    def compare(spec, **settings):
        class TraceRecorder(cuda_graphs.GraphRecorder):
            def has_enough_memory(self):
                return True

            def capture_graph(self, function):
                tensors = [*get_state(trainer).values(), *trainer._gradients.buffers, trainer._previous_statistics]
                snapshots = [tensor.clone() for tensor in tensors]
                trace = make_fx(function)()
                torch._foreach_copy_(tensors, snapshots)  # tracing runs the function, but a capture does not
                return torch.no_grad()(trace)

        expected = run_steps(make_trainer(spec, STEP_COUNT, **settings), spec)
        monkeypatch.setattr(cuda_graphs, "GraphRecorder", TraceRecorder)
        monkeypatch.setattr("yolo_core.devices.supports_graphs", lambda device: True)
        trainer = make_trainer(spec, STEP_COUNT, **settings)
        actual = run_steps(trainer, spec)
        assert trainer._update_step.graph_count == 1
        assert trainer._gradient_step.graph_count == (2 if spec.arch == "yolov1" else 3)
        assert_identical(actual, expected)

    return compare


@pytest.mark.parametrize(("arch", "settings"), CASES)
def test_traced_steps_equal_eager_steps(compare_trace_with_eager, arch, settings):
    compare_trace_with_eager(make_small_spec(arch), **settings)


def test_trace_comparison_fails_if_the_ema_weight_is_a_python_value(compare_trace_with_eager, monkeypatch):
    step, update = Trainer.train_step, ModelEma.update

    def store_ema_weight(trainer, step_index, *batch):
        trainer.ema.weight = trainer.schedule.get_ema_weight(step_index)
        return step(trainer, step_index, *batch)

    monkeypatch.setattr(Trainer, "train_step", store_ema_weight)
    monkeypatch.setattr(ModelEma, "update", lambda ema, state, weight: update(ema, state, ema.weight))
    with pytest.raises(AssertionError, match="ema/"):
        compare_trace_with_eager(make_small_spec("yolov3-tiny"))


def test_graphed_function_frees_its_graphs_if_a_new_shape_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr(cuda_graphs.GraphRecorder, "has_enough_memory", lambda recorder: True)
    monkeypatch.setattr(cuda_graphs.GraphRecorder, "capture_graph", lambda recorder, function: function)

    def double(x):
        if len(x) > 2 and graphed.graph_count:
            raise torch.OutOfMemoryError
        return 2 * x

    graphed = cuda_graphs.GraphedFunction(double, torch.device("cpu"))
    assert [graphed(torch.ones(length)).sum().item() for length in (1, 1, 3, 1)] == [2, 2, 6, 2]
    assert (graphed.graph_count, graphed.is_memory_limited) == (0, True)


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "settings"), [*CASES, ("yolov3", {"precision": "bf16"})])
def test_replayed_steps_equal_eager_steps(arch, settings):
    spec = make_small_spec(arch, width=1 / 8)
    graphed, eager = (make_trainer(spec, STEP_COUNT, "cuda", cuda_graphs=on, **settings) for on in (True, False))
    assert_identical(run_steps(graphed, spec), run_steps(eager, spec))
    assert graphed._gradient_step.graph_count == (2 if arch == "yolov1" else 3)


@pytest.mark.gpu
def test_a_timm_backbone_is_captured():
    spec = make_small_spec("yolov3-tiny", backbone="mobilenetv3_small_050")
    graphed, eager = (make_trainer(spec, STEP_COUNT, "cuda", cuda_graphs=on, precision="bf16") for on in (True, False))
    assert_identical(run_steps(graphed, spec), run_steps(eager, spec))


def _train_rank(rank, backend, world_size, directory):
    torch.backends.cudnn.deterministic = True
    gradient_buckets._MIN_BUCKET_BYTES = 100_000
    distributed.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=world_size)
    spec, results = make_small_spec("yolov3-tiny", width=1 / 8), []
    for use_graphs in (True, False):
        trainer = make_trainer(spec, STEP_COUNT, "cuda", cuda_graphs=use_graphs, precision="bf16")
        if use_graphs:  # a collective that does not wait for its bucket would then read the previous gradient
            trainer.loss.register_forward_hook(lambda *_: torch.cuda._sleep(50_000_000))
        results.append(run_steps(trainer, spec, batch_size=3 - rank, seed=rank))
    assert_identical(*results)
    torch.save({name: p.cpu() for name, p in trainer.network.named_parameters()}, f"{directory}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "world_size"), [("nccl", 1), ("gloo", 2)])  # NCCL takes one rank for each GPU
def test_ranks_that_capture_at_different_steps_equal_eager_ranks(backend, world_size, tmp_path):
    torch.multiprocessing.spawn(_train_rank, (backend, world_size, tmp_path), nprocs=world_size)
    assert_identical(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / f"{world_size - 1}.pt"))


def _capture_synchronizing_function(_):
    graphed = cuda_graphs.GraphedFunction(lambda x: x * x.sum().item(), torch.device("cuda"))
    with pytest.raises(UserError, match="--no-cuda-graphs"):
        graphed(torch.ones(2, device="cuda"))


@pytest.mark.gpu
def test_a_failed_capture_names_the_flag():
    torch.multiprocessing.spawn(_capture_synchronizing_function)  # the failure leaves torch's generator unusable


@pytest.mark.gpu
def test_graphed_detector_equals_eager_detector_also_with_new_weights():
    images = list(np.random.default_rng(0).integers(256, size=(2, 50, 64, 3), dtype=np.uint8))
    graphed = Detector(build_network(SPEC), SPEC, "cuda", cuda_graphs=True)
    for _ in range(12):
        graphed(images[:1])
    network = build_network(SPEC).cuda().eval()
    graphed.load_weights(network)

    (actual,) = graphed(images[1:], min_score=0.001)
    (expected,) = Detector(network, SPEC, "cuda", cuda_graphs=False)(images[1:], min_score=0.001)

    assert graphed._forward.graph_count == 1 and len(actual.boxes)
    assert np.array_equal(actual.boxes, expected.boxes) and np.array_equal(actual.scores, expected.scores)
