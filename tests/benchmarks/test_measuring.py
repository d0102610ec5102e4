import importlib

import pytest

from benchmarks.measuring import Ratio, compare_cases


@pytest.mark.parametrize("module_name", ["accuracy", "evaluate", "predict", "prepare", "scoring", "train"])
def test_benchmark_module_imports(module_name):
    assert callable(importlib.import_module(f"benchmarks.{module_name}").main)


def test_compare_cases_with_selection_prints_medians_ranges_and_ratios(capsys):
    rates = iter([10, 40, 20])
    cases = {"ours": lambda: {"images/s": next(rates)}, "peer": lambda: {"images/s": 5}, "skipped": pytest.fail}
    ratios = [Ratio("ours", "peer", "images/s"), Ratio("ours", "skipped", "images/s")]

    compare_cases(cases, ["ours", "peer"], round_count=3, ratios=ratios)

    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows == ["ours images/s 20 (10 to 40)", "peer images/s 5", "ours / peer images/s 4 (2 to 8)"]
