"""Run the CPU speed benchmarks in sequence, each on a small input and on one ten times larger.

python -m benchmarks SCRATCH_DIRECTORY [--peer PEER_PYTHON] [--rounds 3] [--only NAME...]
"""

import argparse
import subprocess
import sys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch_directory")
    parser.add_argument("--peer", help="the Python interpreter of an environment that has ultralytics")
    parser.add_argument("--rounds", default="3")
    parser.add_argument("--only", nargs="+", help="any of: train train-x10 prepare evaluate scoring predict")
    arguments = parser.parse_args()

    scratch_directory = arguments.scratch_directory
    peer_flags = ["--peer", arguments.peer] if arguments.peer else []
    commands = {
        "train": ["train", scratch_directory, *peer_flags, "--rounds", arguments.rounds],
        "train-x10": ["train", scratch_directory, *peer_flags, "--rounds", "1", "--images", "2080", "--epochs", "1"],
        "prepare": ["prepare", scratch_directory],
        "evaluate": ["evaluate", scratch_directory],
        "scoring": ["scoring"],
        "predict": ["predict", scratch_directory, *peer_flags, "--rounds", arguments.rounds],
    }
    for name, (module_name, *module_arguments) in commands.items():
        if not arguments.only or name in arguments.only:
            print(f"\n{name}", flush=True)
            subprocess.run([sys.executable, "-m", f"benchmarks.{module_name}", *module_arguments], check=True)


if __name__ == "__main__":
    main()
