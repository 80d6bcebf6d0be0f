"""Loads the pretrained parts of perceptual metrics and losses, such as an ImageNet backbone."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from lmlt_arch.common.download import Source, download_once
from lmlt_arch.common.errors import UserError, as_user_error, first_line

ALEXNET = Source(
    "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
    "sha256:7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
)
HUB_FILE = "model.safetensors"
LPIPS_BACKBONES = {"alex": "alexnet", "vgg": "vgg16"}
_REPOSITORIES = {name: f"timm/{name}.tv_in1k" for name in ("vgg16", "resnet18")}  # torchvision's
_URLS = {"alexnet": ALEXNET.url} | {
    name: f"https://huggingface.co/{repository}/resolve/main/{HUB_FILE}"
    for name, repository in _REPOSITORIES.items()
}
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_STAGE_ENDS = {"alexnet": (2, 5, 8, 10, 12), "vgg16": (4, 9, 16, 23, 30)}  # each after a ReLU
_USED_PARTS = {
    "alexnet": ("features",),
    "vgg16": ("features",),
    "resnet18": ("conv1", "bn1", "layer1", "layer2", "layer3"),
}


class ImageNetModule(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(_STD).view(3, 1, 1), persistent=False)

    def normalize(self, images: Tensor) -> Tensor:
        """Takes RGB in 0 to 1. One channel is repeated three times."""
        return (images - self.mean) / self.std


class Backbone(ImageNetModule):
    """The convolutions of torchvision's "alexnet" or "vgg16", frozen, in five stages."""

    def __init__(self, name: str, place: str | None) -> None:
        super().__init__()
        layers = pretrained(name, place).features
        ends = _STAGE_ENDS[name]
        spans = zip((0, *ends), ends, strict=False)
        self.stages = nn.ModuleList(layers[start:end] for start, end in spans)


def pretrained(name: str, place: str | None) -> Any:
    """Returns torchvision's model of that name, frozen. Only the parts that we use have weights."""
    from torchvision.models import get_model

    file = _weights_file(name, place)
    with torch.device("meta"):  # so that no time goes into the classifier's random weights
        model = get_model(name)
    wanted = nn.ModuleDict({part: getattr(model, part) for part in _USED_PARTS[name]})
    with as_user_error(f"backbone: {file} does not hold torchvision's {name}"):
        wanted.load_state_dict(_read_parts(file, _USED_PARTS[name]), assign=True)
    return model.float().requires_grad_(False)


def backbone_weights(name: str, place: str | None) -> dict[str, Tensor]:
    """Returns the tensors that `pretrained` would load."""
    return _read_parts(_weights_file(name, place), _USED_PARTS[name])


def _weights_file(name: str, place: str | None) -> Path:
    """`place` is a file or a folder with the weights. Without it, they are downloaded once."""
    return _named_file(name, Path(place).expanduser()) if place else _downloaded(name)


def learned_weights(package: str, file: str) -> dict[str, Tensor]:
    """Reads a file that the metric's authors ship, without importing their package."""
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise UserError(f"This needs the {package} package. Run: pip install {package}")
    return torch.load(Path(spec.origin).parent / file, "cpu", weights_only=True)


def _read_parts(file: Path, parts: tuple[str, ...]) -> dict[str, Tensor]:
    def is_wanted(name: str) -> bool:
        return name.partition(".")[0] in parts

    if file.suffix == ".safetensors":  # most of VGG's file is the classifier, which is not read
        with safe_open(file, "pt") as stored:
            return {name: stored.get_tensor(name) for name in filter(is_wanted, stored.keys())}
    state = torch.load(file, "cpu", weights_only=True)
    return {name: state[name] for name in filter(is_wanted, state)}


def _named_file(name: str, place: Path) -> Path:
    patterns = (f"{name}[.-]*", HUB_FILE)
    for file in (place, *(file for pattern in patterns for file in sorted(place.glob(pattern)))):
        if file.is_file():
            return file
    raise UserError(
        f"backbone: {place} is neither a file nor a folder with {name}'s weights in it. "
        f"They are at {_URLS[name]}"
    )


def _downloaded(name: str) -> Path:
    try:
        return _alexnet_file() if name == "alexnet" else _hub_file(_REPOSITORIES[name])
    except Exception as error:  # the hub's client raises the errors of several libraries
        raise UserError(
            f"The weights of {name} cannot be fetched. {first_line(error)}\n"
            f"Download {_URLS[name]} on another machine, and name the file or its folder as "
            "`backbone`, beside the `type` of this metric or loss."
        ) from None


def _alexnet_file() -> Path:
    """It goes where torchvision keeps it, so a copy that is already there is used."""
    file = Path(torch.hub.get_dir(), "checkpoints", ALEXNET.url.rpartition("/")[2])
    download_once(ALEXNET, file.parent, file.exists, lambda part: part.replace(file), 1)
    return file


def _hub_file(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, HUB_FILE)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, HUB_FILE))
