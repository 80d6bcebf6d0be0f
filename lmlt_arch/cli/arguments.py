"""Flags that several commands share."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from pathlib import Path

from lmlt_arch.engine import AUTO, PRECISION_NAMES
from lmlt_arch.training import Request


def positive(text: str) -> int:
    if not re.fullmatch("[0-9]+", text) or int(text) == 0:
        raise ArgumentTypeError(f"{text} is not a whole number above zero")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"{text} is not a number from 0 to 1")
    return float(text)


def white_level(text: str) -> int:
    if positive(text) > 65_535:
        raise ArgumentTypeError(f"{text} is above 65535, the highest 16-bit value")
    return int(text)


def size(text: str) -> tuple[int, int]:
    """Parses WIDTHxHEIGHT into (height, width)."""
    width, cross, height = text.lower().partition("x")
    if not cross:
        raise ArgumentTypeError(f"write {text} as WIDTHxHEIGHT, like 320x180")
    return positive(height), positive(width)


def add_forced(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force_yml",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override options, as in train:optim_g:lr=1e-4",
    )


def add_force(parser: _ActionsContainer) -> None:
    parser.add_argument("--force", action="store_true", help="replace an output that exists")


def add_imports(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        metavar="FILE_OR_MODULE",
        help="Python of your own, beside that in custom/ (may be repeated)",
    )


def add_network(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", help="a checkpoint, or a name like LMLT_Tiny_x4")
    parser.add_argument(
        "-opt",
        type=Path,
        metavar="FILE",
        help="an option file: its network, with --weights or else its own",
    )
    add_forced(parser)
    add_imports(parser)
    parser.set_defaults(usage_error=parser.error)


def add_blend(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--blend",
        type=share,
        metavar="B",
        help="of fine-tuned weights, from 0 (those that their run started from) to 1 (their own)",
    )


def require_network(args: Namespace) -> None:
    if args.opt is None and (args.weights is None or args.force_yml):
        args.usage_error("--force_yml needs -opt" if args.weights else "give --weights or -opt")
    if args.opt and getattr(args, "detail", None) is not None:
        args.usage_error("--detail is for our photo weights, and cannot go with -opt")


def add_option_file(parser: ArgumentParser) -> None:
    parser.add_argument("-opt", type=Path, required=True, metavar="FILE", help="the option file")


def add_run_flags(parser: ArgumentParser) -> None:
    add_forced(parser)
    parser.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY",
        help="leave out these keys wherever they are unknown, such as those of a fork",
    )
    add_imports(parser)
    parser.add_argument(
        "--auto_resume", action="store_true", help="continue from the newest intact state"
    )
    parser.add_argument(
        "--debug", action="store_true", help="log every iteration, and save and validate every 8"
    )
    parser.add_argument(
        "--launcher",
        choices=("none", "pytorch", "slurm"),
        help="detected if left out",
    )
    parser.add_argument("--local_rank", "--local-rank", type=int, help="unused: LOCAL_RANK is read")


def request(args: Namespace, file: Path, is_train: bool | None) -> Request:
    ignored = [f"ignore_keys={json.dumps(args.ignore)}"] if args.ignore else []
    return Request(
        file=file,
        is_train=is_train,
        forced=[*args.force_yml, *ignored],
        launcher=args.launcher,
        auto_resume=args.auto_resume,
        debug=args.debug,
    )


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best one)"
    )


def add_precision(parser: ArgumentParser, default: str = "float32") -> None:
    meaning = ": float16 for 8-bit results on most GPUs, else float32" if default == AUTO else ""
    choices = dict.fromkeys((default, *PRECISION_NAMES))
    parser.add_argument(
        "--precision", choices=choices, default=default, help=f"(default: {default}{meaning})"
    )


def add_max_pixels(parser: ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--max-pixels",
        type=positive,
        default=default,
        metavar="N",
        help=f"refuse larger images (default: {default:,})",
    )
