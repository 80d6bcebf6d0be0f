"""Train a network with BasicSR."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.arguments import add_option_file, add_run_flags, request


def configure(parser: ArgumentParser) -> None:
    add_option_file(parser)
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.plugin.patches import run_pipeline
    from lmlt_arch.training.plan import planned

    with planned(request(args, args.opt, is_train=True)) as plan:
        run_pipeline(plan)
