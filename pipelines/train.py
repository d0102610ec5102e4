"""`yolo-ray train`: train a detector on a labeled dataset and publish it to MLflow."""

from pipelines.config.training import TrainConfig
from pipelines.runtime.command import run_as_command
from pipelines.storage.outputs import make_timestamped_name
from pipelines.training.initial_weights import load_initial_weights
from pipelines.training.job import build_detector_job
from pipelines.training.result import TrainResult
from pipelines.training.run import open_run, publish_model, run_training


@run_as_command
def train(config: TrainConfig) -> TrainResult:
    config, initial_weights = load_initial_weights(config)
    run_name = config.name or make_timestamped_name(config.arch)
    run_directory = f"{config.storage}/train/{run_name}"
    with open_run(config, run_name, run_directory) as (dataset, run_logger, sixteen_bit_rule):
        job = build_detector_job(config, dataset, run_directory, initial_weights, sixteen_bit_rule)
        outcome = run_training(job, run_logger)
        model_uri = publish_model(job, run_logger, config.register_as)
    return TrainResult.from_outcome(outcome, run_name, run_directory, run_logger, model_uri)
