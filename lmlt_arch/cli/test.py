"""Score a network on benchmarks with BasicSR, beside the paper's figures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from basicsr.utils import get_root_logger

from lmlt_arch.cli.arguments import add_run_flags, request
from lmlt_arch.plugin import scores
from lmlt_arch.plugin.preflight.plan import planned
from lmlt_arch.plugin.run.replacements import Run


def configure(parser: ArgumentParser) -> None:
    add_run_flags(parser)


def run(args: Namespace) -> None:
    with planned(request(args, training=False), Path.cwd()) as plan:
        test = Run(plan, Path.cwd())
        test.execute()
        for note in plan.notes:  # beside the table, where they are seen
            get_root_logger().warning(note)
        if plan.opt["rank"] == 0 and getattr(test.model, "scores", None):
            content = scores.record(test.model, plan.home)
            heading = f"{plan.opt['name']}, [{content['param_key']}] of {content['weights']}"
            get_root_logger().info(f"{heading}\n{scores.table(content)}")
