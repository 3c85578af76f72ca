"""Runs one of the paper's experiments: writes its JSON and plots, and prints its tables."""

import argparse
import time
from pathlib import Path

from benchmarks.paper import blocks, simulated
from benchmarks.paper.report import Report

UNTIMED = {
    "serving": simulated.serving,
    "prefix": simulated.prefix,
    "chatbot": simulated.chatbot,
    "memory": blocks.memory,
    "sharing": blocks.sharing,
    "block-size": blocks.block_size,
}
CLOSING_SECONDS = 10  # kept back for the last step and the plots


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument("experiment", choices=[*UNTIMED, "measured"])
    parser.add_argument("--data", type=Path, help="the folder of public data; without it, lengths are synthetic")
    parser.add_argument("--output", type=Path, default=Path("docs/results"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="for `measured`")
    parser.add_argument("--seconds", type=float, default=660, help="the most that `measured` takes")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    if args.experiment in UNTIMED:
        UNTIMED[args.experiment](Report(args.output), args.data)
    else:
        from benchmarks.paper.measured import measured
        from benchmarks.paper.real import load

        measured(Report(args.output), load(args.model), began + args.seconds - CLOSING_SECONDS)


if __name__ == "__main__":
    main()
