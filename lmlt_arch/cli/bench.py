"""Time the fast path against the plain network and other runtimes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.analysis.bench import PEER_NAMES, PLAIN, SWINIR
from lmlt_arch.cli.arguments import (
    add_device,
    add_force,
    add_forced,
    add_imports,
    add_precision,
    positive,
    size,
)
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import check_outputs


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        nargs="+",
        default=[],
        metavar="NAME",
        help="sizes like LMLT_Base_x3, with random weights",
    )
    add("--weights", nargs="+", default=[], metavar="FILE", help="checkpoints or published names")
    add(
        "--size",
        nargs="+",
        type=size,
        metavar="WxH",
        help="of the input (default: for a 1280x720 output)",
    )
    add(
        "--against",
        nargs="*",
        choices=(PLAIN, *PEER_NAMES, SWINIR),
        help="default: all that are installed",
    )
    add("--rounds", type=positive, default=5, help="timed calls of each (default: 5)")
    add("--threads", type=positive, help="default: PyTorch's")
    add("--no-memory", action="store_true", help="skip the fresh processes that measure memory")
    add("--train", action="store_true", help="time a training step instead")
    add(
        "-opt",
        type=Path,
        metavar="FILE",
        help="its network. With --train: its recipe under each precision, compilation and kernel",
    )
    add(
        "--loader",
        type=Path,
        metavar="FILE",
        help="time this option file's training loader instead",
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add_force(parser)
    add_forced(parser)
    add_imports(parser)
    add_device(parser)
    add_precision(parser)


def run(args: Namespace) -> None:
    recipe = args.opt if args.train else None
    if args.opt and (args.loader or (recipe and (args.model or args.weights or args.size))):
        raise UserError("-opt goes without --loader. With --train, the file gives all the sizes.")
    if args.opt and not (args.train or args.weights or args.size or args.against is not None):
        raise UserError(
            "Say what to time of -opt: its recipe with --train, or its network with --weights, "
            "--size or --against."
        )
    check_outputs([args.json], args.force)
    from lmlt_arch.analysis.bench.command import run_benchmark

    run_benchmark(args)
