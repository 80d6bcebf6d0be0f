"""Score a network on benchmarks with BasicSR, or the run of a training file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_run_flags, request


def configure(parser: ArgumentParser) -> None:
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.training import scores
    from lmlt_arch.training.plan import planned
    from lmlt_arch.training.run import Run

    with planned(request(args, training=False), Path.cwd()) as plan:
        test = Run(plan, Path.cwd())
        test.execute()
        scores.conclude(plan, test.model)
