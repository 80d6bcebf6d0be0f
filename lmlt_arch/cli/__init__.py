"""The `basicsr` command. Each module named in COMMANDS has `configure(parser)` and `run(args)`.

A command imports its work inside `run`: every one of them is loaded for `--help`.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

from lmlt_arch.common.errors import UserError, first_line, user_traceback
from lmlt_arch.common.memory import explain_lack_of_memory
from lmlt_arch.common.signals import handling
from lmlt_arch.plugin.custom_code import import_source, workspace_imports_allowed

COMMANDS = (
    "train",
    "test",
    "check",
    "init",
    "download",
    "prepare",
    "damage",
    "adapt",
    "finetune",
    "upscale",
    "export",
    "install",
    "bench",
    "profile",
    "lam",
    "features",
    "compare",
    "report",
)
INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, from `arguments` or the command line, and returns its exit status."""
    parser = argparse.ArgumentParser("basicsr", description="Train, test and run LMLT and ESCANet.")
    parser.add_argument(
        "--version", action="version", version=f"lmlt-arch {metadata.version('lmlt-arch')}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and words[0].startswith("--local"):  # torch.distributed.launch puts its flag first
        words.append(words.pop(0))
    args = parser.parse_args(words)

    try:
        # As an exception, SIGTERM lets unfinished files be cleared away.
        with (
            handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)),
            workspace_imports_allowed(),
        ):
            for source in getattr(args, "imports", None) or ():
                import_source(source)
            return args.run(args) or 0
    except (UserError, OSError) as error:
        shown = None if isinstance(error, UserError) else user_traceback(error)
        print(f"basicsr {args.command}: {shown or error}", file=sys.stderr)
        return 1
    except UnicodeEncodeError as error:
        advice = "A name that is not ASCII needs a UTF-8 locale, or PYTHONUTF8=1."
        print(f"basicsr {args.command}: {error}. {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except (MemoryError, RuntimeError) as error:
        cause = explain_lack_of_memory(error)
        if cause is None:
            raise
        print(f"basicsr {args.command}: {cause} {first_line(error)}", file=sys.stderr)
        return 1
