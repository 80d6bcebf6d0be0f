"""Score networks on benchmarks with BasicSR, or the runs of training files."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from lmlt_arch.cli.arguments import add_run_flags, request
from lmlt_arch.common.errors import UserError
from lmlt_arch.training import Request


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-opt",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="option files, which are tested one after the other",
    )
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from torch import distributed

    requests = [request(args, file, is_train=False) for file in dict.fromkeys(args.opt)]
    if len(requests) == 1:
        return _test(requests[0])
    _refuse_shared_names(requests)
    failed = []
    for each in requests:
        try:
            _test(each)
        except UserError as error:
            if distributed.is_initialized():  # the job cannot go on without this process
                raise
            print(error, file=sys.stderr)
            failed.append(str(each.file))
    if failed:
        raise UserError(f"{len(failed)} of {len(requests)} files failed: {', '.join(failed)}.")


def _test(request: Request) -> None:
    from lmlt_arch.plugin.patches import run_pipeline
    from lmlt_arch.training.plan import planned
    from lmlt_arch.training.scores import write_scores

    with planned(request) as plan:
        write_scores(plan, run_pipeline(plan).model)


def _refuse_shared_names(requests: list[Request]) -> None:
    """The later test would move the results of the earlier one aside."""
    from lmlt_arch.config.option_file import read_option_file

    files: dict[str, Path] = {}
    for each in requests:
        name = None
        with suppress(UserError):  # it is reported in its turn
            name = read_option_file(each.file, each.forced).get("name")
        if isinstance(name, str) and files.setdefault(name, each.file) != each.file:
            raise UserError(
                f"{files[name]} and {each.file} are both named {name}, and would share "
                f"results/{name}. Give each a name of its own."
            )
