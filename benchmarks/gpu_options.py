"""The options that the GPU benchmarks share."""

import argparse
from pathlib import Path

import torch


def parse_options(parser: argparse.ArgumentParser, name: str) -> argparse.Namespace:
    results = Path(__file__).parent / f"results/{name}.json"
    parser.add_argument("--out", type=Path, help=f"default {results}")
    parser.add_argument("--seconds", type=float, default=1800, help="start no case after this")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU; needs --out")
    options = parser.parse_args()
    if options.toy and not options.out:
        parser.error("--toy measures nothing of use, so give it an --out of its own")
    if not options.toy and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU. --toy runs the same code on the CPU")
    options.out = options.out or results
    options.out.parent.mkdir(parents=True, exist_ok=True)
    return options
