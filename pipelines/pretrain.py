"""`yolo-ray pretrain`: train a backbone as a classifier, with the same data loader and loop as a detector."""

from pipelines.config.training import PretrainConfig
from pipelines.runtime.command import run_as_command
from pipelines.storage import filesystem
from pipelines.storage.outputs import make_timestamped_name
from pipelines.training.job import build_classifier_job
from pipelines.training.result import TrainResult
from pipelines.training.run import open_run, run_training
from pipelines.training.state import MODEL_PATH


@run_as_command
def pretrain(config: PretrainConfig) -> TrainResult:
    run_name = config.name or make_timestamped_name(config.arch)
    run_directory = f"{config.storage}/pretrain/{run_name}"
    with open_run(config, run_name, run_directory) as (dataset, run_logger, sixteen_bit_rule):
        job = build_classifier_job(config, dataset, run_directory, sixteen_bit_rule)
        outcome = run_training(job, run_logger)
        run_logger.log_file(MODEL_PATH, filesystem.read_bytes(f"{run_directory}/{MODEL_PATH}"))
    return TrainResult.from_outcome(outcome, run_name, run_directory, run_logger, model_uri=f"{run_directory}/model")
