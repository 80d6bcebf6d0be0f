"""`basicsr install`, which copies the networks into a fork of BasicSR, or into ComfyUI."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.common.registry import FORK_SUFFIX
from lmlt_arch.config.user_classes import PACKAGE, workspace_files
from lmlt_arch.families import FAMILIES
from lmlt_arch.plugin.comfyui import MODELS_FOLDER, comfyui_files, comfyui_folder
from lmlt_arch.plugin.own_networks import OwnNetwork, own_network
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.recipes.templates import option_files
from lmlt_arch.weights.entries import RECORD_KEY

# A file with this in it is ours, whether `install` or a person copied it.
_MARK = "works alone in the `archs` folder of a BasicSR fork"
_OWN_OPTION_FORMAT = ("traiNNer", "neosr")
_LOSS = "L1FFTLoss"
_LOSS_TEXT = f'''

class {_LOSS}(nn.Module):
    """The whole loss of LMLT and ESCANet as one `pixel_opt`, since SRModel has no `fft_opt`.

    This file {_MARK}, which every fork scans.
    """

    def __init__(self, loss_weight: float = 1.0, fft_weight: float = 0.05) -> None:
        super().__init__()
        self.loss_weight, self.fft = loss_weight, FFTLoss(fft_weight)

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return self.loss_weight * F.l1_loss(pred, target) + self.fft(pred, target)


LOSS_REGISTRY.register()({_LOSS})
'''
_OWN_ARCH_TEXT = '''"""{name}, whose code is in {package}.

With that folder, this file {mark}.
"""

import json
from functools import partial
{registration}def {name}(**options):
    # It is imported only here, so that a library which it lacks cannot stop the other networks.
    from {package}.{module} import {original} as network_class

    network_g = json.loads(json.dumps(dict(options, type="{type}"), default=str))
    network = network_class(**options)
    network._register_state_dict_hook(partial(_record, network_g))
    return network


def _record(network_g, module, state, prefix, metadata):
    """Names the network in its checkpoints, since its keys may be those of another class."""
    metadata["{record_key}"] = dict(network_g=network_g)
'''


@dataclass
class Installation:
    files: dict[Path, str | bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    next_step: str = ""


def _find_archs(fork: Path) -> Path:
    if not fork.is_dir():
        raise UserError(f"There is no folder {fork}.")
    known = (
        "basicsr/archs",
        "basicsr/models/archs",
        *(f"{host}/archs" for host in _OWN_OPTION_FORMAT),
    )
    found = [fork / place for place in known if (fork / place).is_dir()][:1]
    found = found or [path.parent for path in sorted(fork.glob("*/archs/__init__.py"))]
    if len(found) > 1:
        raise UserError(f"{fork} has several packages with archs/: {', '.join(map(str, found))}.")
    if not found:
        advice = " Name the folder above it." if (fork / "archs").is_dir() else ""
        raise UserError(
            f"{fork} is no BasicSR fork, since none of its packages has archs/, and no ComfyUI, "
            f"since it has no custom_nodes/.{advice}"
        )
    if found[0].parent.name == "lmlt_arch":
        raise UserError(f"{fork} is lmlt-arch itself.")
    return found[0]


def _source(folder: str, name: str) -> str:
    return resources.files("lmlt_arch").joinpath(folder).joinpath(name).read_text(encoding="utf-8")


def plan_installation(target: Path, own_networks: Sequence[str] = ()) -> Installation:
    comfyui = comfyui_folder(target)
    if comfyui is None:
        return _plan_for_fork(target, own_networks)
    if own_networks:
        raise UserError("--network is for forks. ComfyUI gets only LMLT and ESCANet.")
    next_step = (
        'Restart ComfyUI. Its "Load Upscale Model" then takes the shipped weights, and any '
        f"checkpoint of LMLT or ESCANet that you put into {comfyui / MODELS_FOLDER}."
    )
    return Installation(comfyui_files(comfyui), [], next_step)


class _Fork:
    """A fork's package, and the names and files in it that are the fork's own."""

    def __init__(self, top: Path, installation: Installation) -> None:
        self.installation = installation
        self.archs = _find_archs(top)
        self.package = top / self.archs.relative_to(top).parts[0]
        sources = {path: path.read_bytes() for path in self.package.rglob("*.py")}
        ours = {path for path, code in sources.items() if _MARK.encode() in code}
        bundles = {path.parent for path in ours if path.name == "__init__.py"}
        self.theirs = {
            path: code
            for path, code in sources.items()
            if path not in ours and bundles.isdisjoint(path.parents)
        }

    def claim(self, name: str, stem: str) -> tuple[str, Path]:
        """Returns a name and a file in archs/ that the fork does not use."""
        # Some hosts lower-case their names, and a second registration of one crashes them.
        pattern = re.compile(rf"^(class|def) +{name}\b".encode(), re.IGNORECASE | re.MULTILINE)
        owned = any(pattern.search(code) for code in self.theirs.values())
        if owned or self.archs / f"{stem}_arch.py" in self.theirs:
            stem += "_plugin"
        if owned:
            note = f"This fork has its own {name}, so ours is {name + FORK_SUFFIX}."
            self.installation.notes.append(note)
            name += FORK_SUFFIX
        return name, self.archs / f"{stem}_arch.py"

    def add(self, name: str, stem: str, text: str) -> str:
        """Adds a file to archs/, and returns the name that its class has there."""
        installed, file = self.claim(name, stem)
        self.installation.files[file] = re.sub(rf"\b{name}\b", installed, text)
        return installed

    def add_own(self, network: OwnNetwork) -> None:
        host = self.package.name
        if host in ("basicsr", *_OWN_OPTION_FORMAT):  # the others build on an installed BasicSR
            network.check_basicsr_imports(self.package.with_name("basicsr"))
        name, file = self.claim(network.name, network.name.lower())
        if file in self.installation.files:
            raise UserError(f"Another network is already installed as {name}.")
        folder = self.package / f"{file.stem}_files"
        registry = host if (self.package / "utils/registry.py").is_file() else "basicsr"
        registration = f"\nfrom {registry}.utils.registry import ARCH_REGISTRY\n"
        registration += "\n\n@ARCH_REGISTRY.register()\n"
        files = self.installation.files
        files |= {folder / path: text for path, text in network.bundle.files.items()}
        files[folder / "__init__.py"] = f'"""With these files, {file.name} {_MARK}."""\n'
        files[file] = _OWN_ARCH_TEXT.format(
            name=name,
            original=network.name,
            package=f"{host}.{folder.name}",
            module=network.module,
            type=network.type,
            record_key=RECORD_KEY,
            mark=_MARK,
            # NAFNet and Restormer have no registry, and search their files for the name.
            registration=registration if self.archs.parent == self.package else "\n\n",
        )
        needs = f" It needs {', '.join(network.libraries)}." if network.libraries else ""
        self.installation.notes.append(f"In the fork, your network is `type: {name}`.{needs}")


def _plan_for_fork(top: Path, own_networks: Sequence[str]) -> Installation:
    installation = Installation()
    fork = _Fork(top, installation)
    package = fork.package
    names = {}
    for family in FAMILIES:
        stem = family.arch.__name__.rpartition(".")[2].removesuffix("_arch")
        names[family.name] = fork.add(family.name, stem, _source("archs", f"{stem}_arch.py"))
    for name in dict.fromkeys(own_networks):
        with error_context(f"{name} cannot be taken along"):
            fork.add_own(own_network(name))
    if workspace_files() and not own_networks:
        installation.notes.append(
            f"The code in {PACKAGE}/ is not copied. To take a network along, add: --network NAME"
        )
    start = "and start it as usual."
    if package.name == "basicsr" and not (package / "__init__.py").exists():
        # Without this file, Python prefers an installed BasicSR wherever that is on its path.
        installation.files[package / "__init__.py"] = ""
    if package.name == "basicsr":
        start = (
            "and start it from the top of the fork.\n"
            "Without PYTHONPATH, an installed BasicSR would run in place of the fork's:\n"
            "  PYTHONPATH=. python basicsr/train.py -opt FILE"
        )
    if package.name in _OWN_OPTION_FORMAT or fork.archs.parent != package:
        installation.next_step = (
            "This host has its own kind of option file. In one of them, put:\n"
            f"  network_g: {{type: {names['LMLT']}, dim: 36, n_blocks: 8, upscaling_factor: 4}}\n"
            f"with upscaling_factor equal to its scale, {start}"
        )
        return installation

    registry = "from basicsr.utils.registry import LOSS_REGISTRY\n"
    text = _source("losses", "fft_loss.py").replace("import torch\n", f"import torch\n{registry}")
    text = re.sub(r"\nfrom lmlt_arch.*\n|@register\n", "", text)
    loss = fork.add(_LOSS, "l1_fft_loss", text + _LOSS_TEXT)
    for path, text in option_files(PUBLISHED.values(), loss).items():
        for name, installed in names.items():
            text = text.replace(f"type: {name}\n", f"type: {installed}\n")
        installation.files[top / "options" / "lmlt_arch" / path] = text
    sources = fork.theirs.values()
    if any(b"import rgb_to_grayscale" in code and b"functional_tensor" in code for code in sources):
        installation.notes.append(
            "With torchvision 0.17 or later this fork fails on import, until "
            "`functional_tensor` is changed to `functional` in its data/degradations.py."
        )
    installation.next_step = (
        f"Next, in {top}, with the data that the option file names:\n"
        "  PYTHONPATH=. "
        f"python {package.name}/train.py -opt options/lmlt_arch/train_LMLT_Tiny_x2.yml\n"
        "That takes one GPU. Without one, add: --force_yml num_gpu=0"
    )
    return installation
