"""Train a network with BasicSR."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_run_flags, request


def configure(parser: ArgumentParser) -> None:
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.training.plan import planned
    from lmlt_arch.training.run import Run

    with planned(request(args, training=True), Path.cwd()) as plan:
        Run(plan, Path.cwd()).execute()
