"""Runs the benchmarks and prints Markdown. The exit status is 1 if a target was missed."""

import argparse
import os
import sys

import torch
import transformers

from . import attention, attention_edges, blocks, dense, dense_edges, functions, gpu_methods, models, shapes
from .report import Report

SUITES = {
    suite.__name__: suite
    for suite in (
        *(dense.prefill, dense.decode, dense.patterns, dense.memory, blocks.block_masks),
        *(functions.gym_long, functions.gym_short, functions.unsplit, functions.mask_mods),
        *(shapes.dense_shapes, shapes.growth, shapes.cliffs, *dense_edges.SUITES),
        *(attention.sparse, attention.overhead, attention.scaling, *attention_edges.SUITES),
        *(gpu_methods.thresholds, gpu_methods.by_hand),
        *(models.mistral, models.without_sdpa, models.pretrained),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)"
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--runs", type=int, default=1, help="report the median and range of this many")
    parser.add_argument(
        "--shrink",
        type=int,
        default=1,
        help="divide the lengths of sparse, thresholds and by_hand, to rehearse",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    torch.set_num_threads(2)
    torch.manual_seed(0)
    # The targets were set for torch's default, under which only pymask gets huge pages and warm memory.
    has_huge_pages = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
    report = Report(arguments.device, has_targets=not has_huge_pages, shrink=arguments.shrink)
    hardware = torch.cuda.get_device_name(report.device) if report.device.type == "cuda" else "CPU, 2 threads"
    print(f"{hardware}; torch {torch.__version__}; transformers {transformers.__version__}")
    if has_huge_pages:
        print("Every contender gets huge pages and warm memory.")
    for name in arguments.suites or SUITES:
        report.run(SUITES[name], arguments.runs)
    report.summary()
    return 1 if report.missed else 0


if __name__ == "__main__":
    sys.exit(main())
