"""Score a network on benchmarks with BasicSR, or the run of a training file."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.arguments import add_run_flags, request


def configure(parser: ArgumentParser) -> None:
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.plugin.patches import run_pipeline
    from lmlt_arch.training.plan import planned
    from lmlt_arch.training.scores import write_scores

    with planned(request(args, is_train=False)) as plan:
        write_scores(plan, run_pipeline(plan).model)
