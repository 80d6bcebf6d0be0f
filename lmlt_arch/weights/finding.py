"""Finds the checkpoint that a name or an option file stands for, and downloads it if need be."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.common.download import download_once
from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.common.files import write_atomically
from lmlt_arch.weights.checkpoints import Checkpoint, encode_checkpoint, read_checkpoint
from lmlt_arch.weights.names import BODIES, NAMES, WEIGHTS, WEIGHTS_FOLDER, shipped_file
from lmlt_arch.weights.run_records import latest_weights, models_folder, unfinished

if TYPE_CHECKING:  # pydantic is imported only for an option file
    from lmlt_arch.config.schema import NetworkOptions, PathOptions


def weights_file(file_or_name: str | os.PathLike[str]) -> Path:
    """Returns a file as it is. A name comes from the package, the workspace or the cache."""
    path = Path(file_or_name).expanduser()
    name = os.fspath(file_or_name)
    if path.is_file() or path.suffix or path.name != name:
        return path
    if name not in NAMES:
        raise UserError(f"{name} is neither a file nor a published name. {suggestion(name, NAMES)}")
    if name not in (*WEIGHTS, *BODIES):
        return shipped_file(name)
    local = WEIGHTS_FOLDER / f"{name}.pth"
    if name in WEIGHTS and local.exists() and WEIGHTS[name].is_intact(local):
        return local
    from pooch import os_cache

    return download_weights(name, Path(os.environ.get("LMLT_ARCH_CACHE") or os_cache("lmlt-arch")))


def download_weights(name: str, cache: Path | None = None) -> Path:
    """Stores named weights as a .pth file. Outside a `cache`, it replaces no other file."""
    path = (cache or WEIGHTS_FOLDER) / f"{name}.pth"
    refusal = UserError(f"{path} is there but holds other weights. Move it, and try again.")

    def is_stored() -> bool:
        if not path.exists():
            return False
        intact = WEIGHTS[name].is_intact(path)
        if not intact and not cache:
            raise refusal
        return intact

    if name in WEIGHTS:
        download_once(WEIGHTS[name], path.parent, is_stored, lambda file: file.replace(path), 1)
        return path
    ours = read_checkpoint(shipped_file(name))
    state = ours.state
    if name in BODIES:
        body = weights_file(BODIES[name]) if cache else download_weights(BODIES[name])
        state = read_checkpoint(body).state | state
    was_there = path.exists()  # asked first, since another process may store it at any moment
    with suppress(UserError):
        found = read_checkpoint(path).state
        if found.keys() == state.keys() and all(found[key].equal(state[key]) for key in state):
            return path
    if was_there and not cache:
        raise refusal
    write_atomically(path, encode_checkpoint(state, path, ours.training))
    return path


def pretrained_file(paths: "PathOptions", notes: list[str]) -> Path:
    """Returns the file of `path.pretrain_network_g`, or says how to get it."""
    name = paths.pretrain_network_g or ""
    if paths.fallback_network_g and not Path(name).exists():
        notes.append(
            f"There is no file {name}, so these are the weights {paths.fallback_network_g}."
        )
        name = paths.fallback_network_g
    path = weights_file(name) if name in NAMES else Path(name)
    remedy = ""
    if path.is_file():
        return path
    if path.stem in NAMES:
        remedy = f" Run: basicsr download {path.stem}"
    elif path.parent.name == "models":
        recipes = sorted(Path("options").rglob(f"train_{path.parent.parent.name}.yml"))
        remedy = f" To train it, run: basicsr train -opt {recipes[0] if recipes else 'FILE'}"
    raise UserError(f"path.pretrain_network_g: there is no file {path}.{remedy}")


def trained_checkpoint(
    options: "NetworkOptions",
    is_training_file: bool,
    forced: Collection[str],
    notes: list[str],
    named: Path | None = None,
) -> Checkpoint:
    """Returns the weights to test or to run, for an option file and its `forced` keys.

    A file that the command `named` comes first. Next is `path.pretrain_network_g`, unless that is
    only where a training file starts. Last are the newest weights of the file's own run.
    """
    paths = options.path
    key = options.path.param_key_g
    if (named or is_training_file) and "path:param_key_g" not in forced:
        key = None  # the file's key is for other weights
    if named:
        return read_checkpoint(named, key)
    if paths.pretrain_network_g and (not is_training_file or "path:pretrain_network_g" in forced):
        return read_checkpoint(pretrained_file(paths, notes), key)
    newest = latest_weights(models_folder(options.name))
    if newest is None:
        raise UserError(
            f"There are no weights in {models_folder(options.name)}. "
            "To train them, run `basicsr train` on the training file, under this `name`."
        )
    checkpoint = read_checkpoint(newest, key)
    progress = unfinished(checkpoint)
    if progress:
        reached = "iteration {iter:,} of {total_iter:,}".format(**progress)
        notes.append(f"{options.name} has not finished: these weights are of {reached}.")
    return checkpoint
