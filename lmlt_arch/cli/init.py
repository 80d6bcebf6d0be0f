"""Lay out a workspace: the option files, and folders for your code, data and runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.common.files import write_atomically, write_files
from lmlt_arch.config.user_classes import PACKAGE
from lmlt_arch.plugin.custom_code import NOTE
from lmlt_arch.recipes.drawing_templates import drawing_files
from lmlt_arch.recipes.photo_templates import photo_files
from lmlt_arch.recipes.table import RECIPES
from lmlt_arch.recipes.templates import option_files, with_schema
from lmlt_arch.weights.names import WEIGHTS_FOLDER


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--force", action="store_true", help="overwrite edited option files")


def run(args: Namespace) -> None:
    options = args.folder / "options"
    files = with_schema(option_files(RECIPES.values()) | photo_files() | drawing_files())
    texts = {options / path: text for path, text in files.items()}
    written = write_files(texts, force=args.force)
    for folder in ("datasets", WEIGHTS_FOLDER):
        (args.folder / folder).mkdir(parents=True, exist_ok=True)
    note = args.folder / PACKAGE / "README.md"
    if not note.exists():
        write_atomically(note, NOTE.encode())
    print(f"Wrote {len(written)} files to {options}. Next, in {args.folder}:")
    print("  basicsr download benchmark LMLT_Tiny_x4")
    print("  basicsr test -opt options/test_LMLT_Tiny_x4.yml")
