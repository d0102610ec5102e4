"""The table of commands, from which the command line and the settings reference are generated."""

from typing import NamedTuple

from pipelines.config import data, inference, training
from pipelines.config.base import Config


class Command(NamedTuple):
    config_type: type[Config]
    function_path: str
    """MODULE:FUNCTION. The module is imported only when the command runs."""
    decodes_images: bool = True
    """Whether the command line configures OpenCV and Pillow."""
    tunes_malloc: bool = False
    """Whether the command line tunes glibc's allocator. Set for commands that run a network in the same process."""


COMMANDS = {
    "prepare": Command(data.PrepareConfig, "pipelines.prepare:prepare"),
    "anchors": Command(data.AnchorsConfig, "pipelines.anchors:anchors"),
    "train": Command(training.TrainConfig, "pipelines.train:train"),
    "tune": Command(training.TuneConfig, "pipelines.tune:tune"),
    "pretrain": Command(training.PretrainConfig, "pipelines.pretrain:pretrain"),
    "import-darknet": Command(training.ImportConfig, "pipelines.import_darknet:import_darknet"),
    "eval": Command(inference.EvalConfig, "pipelines.evaluate:evaluate", tunes_malloc=True),
    "predict": Command(inference.PredictConfig, "pipelines.predict:predict", tunes_malloc=True),
    "compare": Command(inference.CompareConfig, "pipelines.compare:compare", tunes_malloc=True),
    "promote": Command(inference.PromoteConfig, "pipelines.promote:promote", tunes_malloc=True),
    "rollback": Command(inference.RollbackConfig, "pipelines.promote:rollback", decodes_images=False),
    "export": Command(inference.ExportConfig, "pipelines.export:export"),
}
