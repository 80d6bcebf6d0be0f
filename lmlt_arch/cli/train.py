"""Train a network with BasicSR."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_run_flags, request
from lmlt_arch.common.errors import UserError


def configure(parser: ArgumentParser) -> None:
    add_run_flags(parser)


def run(args: Namespace) -> None:
    import torch

    from lmlt_arch.plugin.preflight.plan import planned
    from lmlt_arch.plugin.run.replacements import Run

    with planned(request(args, training=True), Path.cwd()) as plan:
        try:
            Run(plan, Path.cwd()).execute()
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU ran out of memory. train.micro_batch_size splits each batch into parts, "
                "and leaves the recipe as it is."
            ) from None
