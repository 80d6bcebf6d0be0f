"""`basicsr install`, which copies the networks and their loss into a fork of BasicSR."""

import re
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.registry import FORK_SUFFIX
from lmlt_arch.families import FAMILIES
from lmlt_arch.recipes.table import PUBLISHED
from lmlt_arch.recipes.templates import option_files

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


@dataclass
class Installation:
    files: dict[Path, str] = field(default_factory=dict)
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
        raise UserError(f"{fork} is no BasicSR fork: none of its packages has archs/.{advice}")
    if found[0].parent.name == "lmlt_arch":
        raise UserError(f"{fork} is lmlt-arch itself.")
    return found[0]


def _source(folder: str, name: str) -> str:
    return resources.files("lmlt_arch").joinpath(folder).joinpath(name).read_text(encoding="utf-8")


def plan_installation(fork: Path) -> Installation:
    archs = _find_archs(fork)
    package = fork / archs.relative_to(fork).parts[0]
    sources = {path: path.read_bytes() for path in package.rglob("*.py")}
    theirs = {path: code for path, code in sources.items() if _MARK.encode() not in code}
    installation = Installation()

    def add(name: str, stem: str, text: str) -> str:
        # Some hosts lower-case their names, and a second registration of one crashes them.
        pattern = re.compile(rf"^(class|def) +{name}\b".encode(), re.IGNORECASE | re.MULTILINE)
        owned = any(pattern.search(code) for code in theirs.values())
        if owned or archs / f"{stem}_arch.py" in theirs:
            stem += "_plugin"
        if owned:
            renamed = name + FORK_SUFFIX
            installation.notes.append(f"This fork has its own {name}, so ours is {renamed}.")
            text = re.sub(rf"\b{name}\b", renamed, text)
            name = renamed
        installation.files[archs / f"{stem}_arch.py"] = text
        return name

    names = {}
    for family in FAMILIES:
        stem = family.arch.__name__.rpartition(".")[2].removesuffix("_arch")
        names[family.name] = add(family.name, stem, _source("archs", f"{stem}_arch.py"))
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
    if package.name in _OWN_OPTION_FORMAT or archs.parent != package:
        installation.next_step = (
            "This host has its own kind of option file. In one of them, put:\n"
            f"  network_g: {{type: {names['LMLT']}, dim: 36, n_blocks: 8, upscaling_factor: 4}}\n"
            f"with upscaling_factor equal to its scale, {start}"
        )
        return installation

    registry = "from basicsr.utils.registry import LOSS_REGISTRY\n"
    text = _source("losses", "fft_loss.py").replace("import torch\n", f"import torch\n{registry}")
    text = re.sub(r"\nfrom lmlt_arch.*\n|@register\n", "", text)
    loss = add(_LOSS, "l1_fft_loss", text + _LOSS_TEXT)
    for path, text in option_files(PUBLISHED.values(), loss).items():
        for name, installed in names.items():
            text = text.replace(f"type: {name}\n", f"type: {installed}\n")
        installation.files[fork / "options" / "lmlt_arch" / path] = text
    if any(b"import rgb_to_grayscale" in c and b"functional_tensor" in c for c in theirs.values()):
        installation.notes.append(
            "With torchvision 0.17 or later this fork fails on import, until "
            "`functional_tensor` is changed to `functional` in its data/degradations.py."
        )
    installation.next_step = (
        f"Next, in {fork}, with the data that the option file names:\n"
        "  PYTHONPATH=. "
        f"python {package.name}/train.py -opt options/lmlt_arch/train_LMLT_Tiny_x2.yml\n"
        "That takes one GPU. Without one, add: --force_yml num_gpu=0"
    )
    return installation
