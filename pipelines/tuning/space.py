"""The search space of a sweep, and Optuna's suggestions and importances over it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from pipelines.config.training import Choices, Range, TuneConfig
from pipelines.tuning.records import TrialRecord
from yolo_core.errors import UserError
from yolo_core.images import MAX_STRIDE

type SearchSpace = dict[str, BaseDistribution]
"""By setting name."""

LOSS_WEIGHT_NAMES = ("lambda_coord", "lambda_obj", "lambda_noobj", "lambda_class")
_LOSS_WEIGHT_FACTOR = 4
_RANDOM_TRIAL_COUNT = 6


def build_search_space(config: TuneConfig, class_count: int) -> SearchSpace:
    """Return ranges around the config's values for the loss settings that have an effect, updated by `config.space`."""
    recipe = config.training_recipe
    loss_weights = {name: getattr(config, name) for name in LOSS_WEIGHT_NAMES}
    if class_count == 1 and recipe.uses_softmax:
        del loss_weights["lambda_class"]
    domains: dict[str, Range | Choices | None] = {
        name: Range(low=weight / _LOSS_WEIGHT_FACTOR, high=weight * _LOSS_WEIGHT_FACTOR, log=True)
        for name, weight in loss_weights.items()
        if weight
    }
    if recipe.has_ignore_threshold:
        domains["ignore_threshold"] = Range(low=0.3, high=0.9)
    domains |= config.space

    space = {name: _build_distribution(config, name, domain) for name, domain in domains.items() if domain is not None}
    if not space:
        raise UserError("space: every setting is fixed, so there is nothing to search")
    return space


def _build_distribution(config: TuneConfig, name: str, domain: Range | Choices) -> BaseDistribution:
    def coerce_value(value: object) -> Any:
        """Convert `value` to the setting's type."""
        return getattr(config.build_trial_config(**{name: value}), name)

    if not isinstance(domain, Range):
        return CategoricalDistribution([coerce_value(choice) for choice in domain])
    if isinstance(coerce_value(domain.low), int):
        step = MAX_STRIDE if name == "image_size" else 1
        return IntDistribution(int(domain.low), int(domain.high), log=domain.log, step=step)
    return FloatDistribution(domain.low, domain.high, log=domain.log)


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(previous_verbosity)


@_silence_optuna()
def suggest_parameters(space: SearchSpace, completed_trials: Iterable[TrialRecord], seed: int) -> dict[str, Any]:
    """Return the next trial's settings. The study is rebuilt on each call, so resuming needs no sampler state."""
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIAL_COUNT)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for record in completed_trials:
        # TPE ignores a trial in the state FAIL, but ranks a PRUNED one last.
        state = TrialState.COMPLETE if record.status == "finished" else TrialState.PRUNED
        _add_trial(study, space, record, state=state, value=record.ap, intermediate_values=record.ap_by_epoch)
    return study.ask(space).params


@_silence_optuna()
def compute_importances(space: SearchSpace, completed_trials: Sequence[TrialRecord]) -> tuple[int, dict[str, float]]:
    """Return the last epoch that all trials reached, and each setting's fANOVA importance for the AP at that epoch."""
    validated_trials = [record for record in completed_trials if record.status != "failed" and record.ap_by_epoch]
    epoch = min((max(record.ap_by_epoch) for record in validated_trials), default=0)
    study = optuna.create_study(direction="maximize")
    for record in validated_trials:
        _add_trial(study, space, record, value=record.ap_by_epoch[epoch])
    distinct_aps = {trial.value for trial in study.trials}
    if len(distinct_aps) < 2:
        return epoch, dict.fromkeys(space, 0.0)
    evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
    return epoch, optuna.importance.get_param_importances(study, evaluator=evaluator)


def _add_trial(study: optuna.Study, space: SearchSpace, record: TrialRecord, **result: Any) -> None:
    with contextlib.suppress(ValueError):  # the baseline's values can be outside a range from `config.space`
        study.add_trial(optuna.trial.create_trial(params=record.params, distributions=space, **result))
