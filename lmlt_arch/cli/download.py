"""Download published weights and data sets to where the option files look for them."""

import sys
from argparse import ArgumentParser, Namespace

from lmlt_arch.common.errors import DownloadFailed, UserError, suggestion
from lmlt_arch.data.download import DATA, download_dataset, download_from_second_source
from lmlt_arch.recipes.table import PREPARE_DIV2K
from lmlt_arch.weights.names import NAMES

_IN_THE_ARCHIVE_ONLY = ("b100", "urban100")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help=", ".join([*NAMES, *DATA]))


def run(args: Namespace) -> None:
    names = dict.fromkeys(map(_canonical, args.names))
    for name in names:
        if name == "benchmark":
            needs_all = any(each.lower() in _IN_THE_ARCHIVE_ONLY for each in args.names)
            _download_benchmarks(needs_all)
        elif name in DATA:
            print(f"{name} is in {download_dataset(DATA[name])}")
        else:
            from lmlt_arch.weights.finding import download_weights

            print(f"{name} is in {download_weights(name)}")
    if "DIV2K" in names:
        print(f"DIV2K is for academic research only. Next:\n  {PREPARE_DIV2K}")


def _download_benchmarks(needs_all: bool) -> None:
    """If the archive's host is down, the two sets that the recipes need most come from another."""
    try:
        print(f"benchmark is in {download_dataset(DATA['benchmark'])}")
    except DownloadFailed as error:
        if needs_all:
            raise
        print(f"{error}\nTrying a second source for Set5 and Set14.", file=sys.stderr, flush=True)
        for name in ("Set5", "Set14"):
            print(f"{name} is in {download_from_second_source(name)}")
        print(
            "Warning: B100 and Urban100 were not downloaded, and a test skips a set that is "
            "absent. Run this again later to get them.",
            file=sys.stderr,
        )


def _canonical(name: str) -> str:
    names = {known.lower(): known for known in (*NAMES, *DATA)}
    if name.lower() == "manga109":
        raise UserError("Manga109 is given out only on request by its makers: see docs/data.md.")
    if name.lower() in ("set5", "set14", *_IN_THE_ARCHIVE_ONLY):
        return "benchmark"
    if name.lower() not in names:
        raise UserError(f"Nothing is published as {name}. {suggestion(name, names.values())}")
    return names[name.lower()]
