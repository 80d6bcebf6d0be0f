"""The network of a checkpoint or an option file. BasicSR is imported only where that takes it."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.download import weights_file
from lmlt_arch.plugin.options.option_file import Options, read_option_file
from lmlt_arch.weights.checkpoints import ADAPTED, read_checkpoint
from lmlt_arch.weights.loading import build, is_ours, names_a_family

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Rebuilt:
    """In eval mode, frozen, not on the fast path, and ready for images of any size."""

    name: str
    network: nn.Module
    network_g: Options | None  # None where the weights say it all
    adapted: str | None = None  # from what, if `basicsr adapt` made the weights

    @property
    def label(self) -> str:
        return f"{self.name} (adapted)" if self.adapted else self.name


def rebuild(
    weights: Source | None, file: Source | None = None, forced: Sequence[str] = ()
) -> Rebuilt:
    """With an option file, its `network_g` decides, and `weights` stand in for its own."""
    path = None if weights is None else weights_file(weights)
    if file is not None:
        return from_options(Path(file), forced, path)
    if path is None:
        raise UserError("Name a checkpoint with --weights, or an option file with -opt.")
    checkpoint = read_checkpoint(path)
    run = path.absolute().parent.parent if path.parent.name == "models" else None
    name = path.stem if run is None else f"{run.name} {path.stem}".removesuffix(" net_g_latest")
    if not is_ours(checkpoint):
        from lmlt_arch.plugin.networks import from_record

        return Rebuilt(name, from_record(checkpoint), checkpoint.network_g)
    network = build(checkpoint.state, path)
    if checkpoint.network_g is None and run is not None:
        _warn_of_a_subclass(run, type(network).__name__)
    return Rebuilt(name, network, None, checkpoint.training.get(ADAPTED))


def from_options(
    file: Path, forced: Sequence[str], weights: Path | None = None, trained: bool = True
) -> Rebuilt:
    from lmlt_arch.plugin.networks import from_option_file

    return Rebuilt(*from_option_file(file, forced, weights, trained))


def load_network(path: Source) -> nn.Module:
    return rebuild(path).network


def _warn_of_a_subclass(run: Path, taken_for: str) -> None:
    """A checkpoint without a record may still lie beside its run's copy of the options."""
    for file in sorted(run.glob("*.y*ml")):
        with suppress(UserError, OSError, KeyError, TypeError):
            section = read_option_file(file)["network_g"]
            if not names_a_family(section):
                print(
                    f"Warning: these weights run as {taken_for}, but {file} names "
                    f"{section['type']}. To run that, pass the file with -opt.",
                    file=sys.stderr,
                )
