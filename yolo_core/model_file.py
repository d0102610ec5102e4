"""The file format of models and checkpoints: safetensors, with JSON metadata in the header.

A model is a spec, weights and a record of its training images. A checkpoint is a model with the EMA weights, plus the
state needed to resume training.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from yolo_core.errors import RunError, UserError
from yolo_core.models import Network, build_network
from yolo_core.spec import MODEL_FILE_NAME, ModelSpec, read_header, read_spec
from yolo_core.training_images import TrainingImages

_TRAINING_STATE_PREFIX = "training/"
_CONTENT_HASHES_KEY = "training_images/content_hashes"  # a tensor
_FINGERPRINTS_KEY = "training_images/dataset_fingerprints"  # JSON in the header


@dataclass(frozen=True)
class ModelFile:
    spec: ModelSpec
    weights: dict[str, Tensor]
    """The network's `state_dict()`."""
    training_state: dict[str, Tensor] = field(default_factory=dict)
    """In a checkpoint, the trainer's `state_dict()`."""
    progress: dict[str, Any] = field(default_factory=dict)
    """In a checkpoint, the run's step, config and metric history."""
    training_images: TrainingImages = field(default_factory=TrainingImages)

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        """Read a local model file, checkpoint or model directory."""
        file_path = Path(path)
        if file_path.is_dir():
            file_path /= MODEL_FILE_NAME
        if not file_path.is_file():
            raise UserError(f"no model at {file_path}")
        return cls.from_bytes(file_path.read_bytes(), str(file_path))

    @classmethod
    def from_bytes(cls, data: bytes, file_name: str) -> Self:
        """Parse the contents of a model file or checkpoint. `file_name` is used in error messages."""
        spec = read_spec(data, file_name)
        header = read_header(data, file_name)
        try:
            tensors = safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise UserError(f"{file_name} is corrupt or truncated: {error}") from None
        if _CONTENT_HASHES_KEY in tensors:
            content_hashes = tensors.pop(_CONTENT_HASHES_KEY).numpy()
            training_images = TrainingImages(content_hashes, tuple(json.loads(header[_FINGERPRINTS_KEY])))
        elif spec.dataset_fingerprint:  # all that format version 1 recorded
            training_images = TrainingImages(dataset_fingerprints=(spec.dataset_fingerprint,))
        else:
            training_images = TrainingImages()
        weights, training_state = {}, {}
        for key, tensor in tensors.items():
            if key.startswith(_TRAINING_STATE_PREFIX):
                training_state[key.removeprefix(_TRAINING_STATE_PREFIX)] = tensor
            else:
                weights[key] = tensor
        return cls(spec, weights, training_state, json.loads(header["progress"]), training_images)

    def to_bytes(self) -> bytes:
        return safetensors.torch.save(self._collect_tensors(), self._build_metadata())

    def write_file(self, path: str | Path) -> None:
        """Write to a local path. Unlike `to_bytes`, this does not copy the tensors or block other threads."""
        safetensors.torch.save_file(self._collect_tensors(), path, self._build_metadata())

    def without_training_state(self) -> "ModelFile":
        return ModelFile(self.spec, self.weights, training_images=self.training_images)

    def build_network(self) -> Network:
        """Return the network with these weights, in eval mode on the CPU."""
        with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's RNG
            network = build_network(self.spec)
        network.load_state_dict(self.weights)
        return network.eval()

    def _collect_tensors(self) -> dict[str, Tensor]:
        """Return all tensors by their key in the file. Raises RunError if one is not finite."""
        tensors = self.weights | {_TRAINING_STATE_PREFIX + key: tensor for key, tensor in self.training_state.items()}
        for key, tensor in tensors.items():
            if not tensor.sum().isfinite():
                raise RunError(f"cannot save the model: tensor {key!r} contains NaN or Inf")
        tensors[_CONTENT_HASHES_KEY] = torch.tensor(self.training_images.content_hashes)
        return {key: tensor.contiguous() for key, tensor in tensors.items()}

    def _build_metadata(self) -> dict[str, str]:
        return {
            "spec": self.spec.model_dump_json(),
            "progress": json.dumps(self.progress),
            _FINGERPRINTS_KEY: json.dumps(self.training_images.dataset_fingerprints),
        }
