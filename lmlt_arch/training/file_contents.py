"""Digests the weights that a run's settings name, so that it knows them wherever they lie."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError, as_user_error
from lmlt_arch.config import settings as flat
from lmlt_arch.config.components import argument_defaults
from lmlt_arch.config.schema import PathOptions
from lmlt_arch.config.settings import CONTENT, FIRST_WEIGHTS, Settings
from lmlt_arch.metrics.backbones import LPIPS_BACKBONES, backbone_weights
from lmlt_arch.models.criteria import load_teacher
from lmlt_arch.weights.checkpoints import read_checkpoint, tensors_digest
from lmlt_arch.weights.finding import pretrained_file
from lmlt_arch.weights.input_range import input_range_of

# Other files that a class names may be its own output, which changes as the run goes on.
_WEIGHT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


def with_contents(settings: Settings, paths: PathOptions) -> Settings:
    """Adds the digests that the settings lack. A file that cannot be read gets none."""
    found = {}
    for key, kind in _weight_keys(settings).items():
        if key + CONTENT not in settings:
            with suppress(UserError), as_user_error(key):
                found[key + CONTENT] = _content(key, kind, settings, paths)
    return settings | found


def _weight_keys(settings: Settings) -> dict[str, Any]:
    """Returns the keys that name weights. That of a backbone comes with the class that loads it."""
    keys: dict[str, Any] = {}
    for key, value in settings.items():
        is_file = isinstance(value, str) and value.endswith(_WEIGHT_SUFFIXES)
        if key.startswith("datasets."):  # a data set has a fingerprint, and may be huge
            continue
        if is_file or key == FIRST_WEIGHTS or key.endswith(".teacher"):
            keys[key] = None
    for prefix, kind in flat.components(settings).items():
        is_ours = getattr(kind, "__module__", "").startswith("lmlt_arch.")
        if is_ours and "backbone" in argument_defaults(kind):
            keys[f"{prefix}backbone"] = kind
    return keys


def _content(key: str, kind: Any, settings: Settings, paths: PathOptions) -> str:
    name = settings.get(key, "")
    if kind is not None:
        default = argument_defaults(kind).get("net", "")
        net = settings.get(key.removesuffix("backbone") + "net", default)
        backbone = LPIPS_BACKBONES.get(net) or getattr(kind, "backbone_name", "vgg16")
        return tensors_digest(backbone_weights(backbone, name))
    if key.endswith(".teacher"):
        teacher = load_teacher(name)
        weights = tensors_digest(teacher.network.state_dict())
        return flat.digest(weights, teacher.network_g, input_range_of(teacher.network).as_record())
    if key == FIRST_WEIGHTS:
        file = pretrained_file(paths.model_copy(update={"pretrain_network_g": name}), [])
        return tensors_digest(read_checkpoint(file, paths.param_key_g).state)
    return tensors_digest(read_checkpoint(Path(name).expanduser()).state)
