"""Runs the benchmarks, and prints Markdown that shows each missed target."""

import argparse
import re
import sys
from pathlib import Path

import torch
import transformers

from . import (
    attention,
    attention_edges,
    attention_gathers,
    blocks,
    dense,
    dense_edges,
    functions,
    gpu_methods,
    lazy,
    models,
    page,
    ragged,
    shapes,
)
from .report import Report

SUITES = {
    suite.__name__: suite
    for suite in (
        *(dense.prefill, dense.warm_prefill, dense.decode, dense.patterns, dense.memory, blocks.block_masks),
        *(
            functions.gym_long,
            functions.gym_short,
            functions.unsplit,
            functions.spellings,
            functions.mask_mods,
        ),
        *(shapes.dense_shapes, shapes.growth, shapes.cliffs, *dense_edges.SUITES),
        *(attention.sparse, attention.overhead, attention.scaling, *attention_edges.SUITES),
        *attention_gathers.SUITES,
        *lazy.SUITES,
        *ragged.SUITES,
        *(gpu_methods.thresholds, gpu_methods.by_hand),
        *(models.mistral, models.compiled_whole, models.attached, models.without_sdpa, models.pretrained),
    )
}


def setting(device: torch.device, runs: int) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
        hardware = ", ".join([*name, torch.backends.cpu.get_cpu_capability(), "2 threads"])
    software = f"torch {torch.__version__}; transformers {transformers.__version__}"
    return f"{hardware}; {software}; {runs} run{'s' * (runs > 1)}."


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
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--write", action="store_true", help="rewrite the tables of docs/performance.md")
    arguments = parser.parse_args()
    if arguments.write:
        if arguments.suites:
            parser.error("--write runs the page's own suites, so that all its figures are from one sitting")
        arguments.suites = page.suites_of(page.PAGE.read_text())
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    torch.set_num_threads(2)
    torch.manual_seed(0)
    report = Report(arguments.device, shrink=arguments.shrink)
    measured_on = setting(report.device, arguments.runs)
    print(measured_on)
    for name in arguments.suites or SUITES:
        report.run(SUITES[name], arguments.runs)
    report.summary()
    if arguments.write:
        page.PAGE.write_text(page.rewritten(page.PAGE.read_text(), measured_on, report.comparisons))
    return 1 if arguments.strict and report.missed else 0


if __name__ == "__main__":
    sys.exit(main())
