"""Fine-tune named weights on a folder of your own images, and score them before and after."""

import os
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_forced, positive
from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.common.files import write_atomically
from lmlt_arch.recipes.fine_tuning import STARTS, fine_tuning_file
from lmlt_arch.training import Request
from lmlt_arch.weights.names import DEFAULT_SCALE, SHARP

ITERATIONS = 300


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGES", help="sharp, clean images, or folders")
    add("--name", type=_name, required=True, help="of the run, its option file and its data")
    add("--weights", default=SHARP[DEFAULT_SCALE], help="a name (default: %(default)s)")
    add("--iterations", type=positive, default=ITERATIONS, metavar="N", help="default: %(default)s")
    add_forced(parser)


def _name(text: str) -> str:
    if not text.replace("_", "").replace("-", "").isalnum() or len(text.encode()) > 200:
        raise ArgumentTypeError(f"{text!r} must be a short name of letters, digits, _ and -")
    return text


def run(args: Namespace) -> None:
    if args.weights not in STARTS:
        raise UserError(
            f"--weights takes a name here, which tells what the weights were trained for, and "
            f"{args.weights} is none. {suggestion(args.weights, STARTS)}"
        )
    data = Path("datasets", args.name)
    file = Path("options", f"train_{args.name}.yml")
    folder = Path("experiments", args.name)
    again = ["basicsr", "train", "-opt", file.as_posix(), "--auto_resume"]
    again += ["--force_yml", *args.force_yml] if args.force_yml else []
    taken = [path for path in (file, data, folder) if os.path.lexists(path)]
    if taken:
        advice = f" To continue that run: {shlex.join(again)}" if file.exists() else ""
        raise UserError(f"{taken[0]} exists, so choose another --name.{advice}")

    from lmlt_arch.data.fine_tuning_sets import write_sets
    from lmlt_arch.images.finding import images_in
    from lmlt_arch.plugin.patches import run_pipeline
    from lmlt_arch.training.plan import planned

    notes: list[str] = []
    images = images_in(args.images, notes)
    for note in notes:
        print(note, file=sys.stderr)
    held_out = write_sets(images, data)
    write_atomically(
        file, fine_tuning_file(args.name, args.weights, data, args.iterations).encode()
    )
    print(f"Of {len(images):,} images, these are kept apart for scoring:", *held_out, sep="\n  ")
    print(f"Wrote {data} and {file}. If the run stops, continue it with:\n  {shlex.join(again)}")
    with planned(Request(file, is_train=True, forced=args.force_yml, launcher="none")) as plan:
        run_pipeline(plan)
    result = Path(os.path.relpath(plan.folder), "models", "net_g_best.pth").as_posix()
    print(f"To use the result:\n  basicsr upscale INPUT -o OUTPUT --weights {result}")
