"""Download published weights and data sets to where the option files look for them."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.data.download import DATA, download_dataset
from lmlt_arch.recipes.table import PREPARE_DIV2K
from lmlt_arch.weights.names import NAMES


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help=", ".join([*NAMES, *DATA]))


def run(args: Namespace) -> None:
    names = dict.fromkeys(map(_canonical, args.names))
    for name in names:
        if name in DATA:
            print(f"{name} is in {download_dataset(DATA[name])}")
        else:
            from lmlt_arch.weights.finding import download_weights

            print(f"{name} is in {download_weights(name)}")
    if "DIV2K" in names:
        print(f"DIV2K is for academic research only. Next:\n  {PREPARE_DIV2K}")


def _canonical(name: str) -> str:
    names = {known.lower(): known for known in (*NAMES, *DATA)}
    if name.lower() == "manga109":
        raise UserError("Manga109 is given out only on request by its makers: see docs/data.md.")
    if name.lower() in ("set5", "set14", "b100", "urban100"):
        return "benchmark"
    if name.lower() not in names:
        raise UserError(f"Nothing is published as {name}. {suggestion(name, names.values())}")
    return names[name.lower()]
