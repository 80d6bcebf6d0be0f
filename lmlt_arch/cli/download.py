"""Fetch published weights and data sets to where the option files look for them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.data.sources import DATA, WEIGHTS
from lmlt_arch.recipes.table import PREPARE_DIV2K
from lmlt_arch.weights.own import OWN


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help=", ".join([*WEIGHTS, *OWN, *DATA]))


def run(args: Namespace) -> None:
    from lmlt_arch.data.download import canonical, download

    names = dict.fromkeys(canonical(name) for name in args.names)
    for name in names:
        print(f"{name} is in {download(name, Path())}")
    if "DIV2K" in names:
        print(f"DIV2K is for academic research only. Next:\n  {PREPARE_DIV2K}")
