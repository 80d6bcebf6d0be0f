"""Train a network with BasicSR."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.arguments import add_run_flags, request


def configure(parser: ArgumentParser) -> None:
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.plugin.patches import run_pipeline
    from lmlt_arch.training.plan import planned

    with planned(request(args, is_train=True)) as plan:
        run_pipeline(plan)
