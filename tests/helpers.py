import copy
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from lmlt_arch import LMLT
from lmlt_arch.analysis.bench.plain import Plain
from lmlt_arch.common.memory import process_bytes
from lmlt_arch.engine.fast_path import accelerate
from lmlt_arch.engine.training import ready_for_training

REPOSITORY = Path(__file__).resolve().parent.parent
BASICSR = [sys.executable, "-m", "lmlt_arch"]
PUBLISHED = ["LMLT_Tiny_x2", "LMLT_Tiny_x3", "LMLT_Tiny_x4", "ESCANet_Base_x3"]  # `make test-data`
UPSCALER = {"type": "LMLT", "dim": 8, "n_blocks": 1, "upscaling_factor": 2}  # of `upscaler()`
SMALL_NETWORK = {"type": "ESCANet", "dim": 8, "n_blocks": 1, "upscaling_factor": 2}


def only_on_linux(reason):
    return pytest.mark.skipif(sys.platform != "linux", reason=reason)


def need_triton():
    """Skips a test, or its whole module, on Windows, on a Mac and with torch 2.6."""
    __tracebackhide__ = True
    pytest.importorskip("triton", minversion="3.3")


def need_imagecodecs_2026():
    """Skips a test on Python 3.10, whose imagecodecs reads these files but cannot make them."""
    __tracebackhide__ = True
    pytest.importorskip("imagecodecs", minversion="2026.3")


def photo(height, width, channels=3, seed=0):
    coarse = np.random.default_rng(seed).random((height // 5 + 2, width // 5 + 2, channels))
    smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return (smooth.clip(0, 1) * 255).round().astype(np.uint8)


def save_image(pixels, path, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **settings)
    return Path(path)


def pixels_of(path):
    with Image.open(path) as image:
        return np.asarray(image)


def scrambled(network):
    """With norms and biases away from their tidy initial values."""
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return network.eval().requires_grad_(False)


def upscaler(scale=2):
    """An LMLT that spreads each pixel along its slope, with a faint trace of its random block."""
    network = scrambled(LMLT(8, 1, scale=scale))
    block = network.feats[0]
    last = network.to_img[0]
    for layer in (network.to_feat, block.lhsb.aggr, block.ccm.ccm[2], last):
        layer.weight.mul_(1e-3)
        layer.bias.zero_()
    offsets = (torch.arange(scale) + 0.5) / scale - 0.5
    along = torch.stack([-offsets / 2, torch.ones(scale), offsets / 2], dim=1)
    taps = torch.einsum("yi,xj->yxij", along, along).flatten(0, 1)
    for colour in range(3):
        network.to_feat.weight[colour, colour, 1, 1] = 0.5  # the long skip doubles it
        last.weight[colour * scale**2 : (colour + 1) * scale**2, colour] = taps
    return network


def fast(network, precision="float32"):
    """A copy on the fast path that shares the network's modules. The network keeps its forward."""
    return accelerate(copy.copy(network), precision)


def with_cpu_kernels(network):
    ready_for_training(network, "float32", "auto")
    return network


def make_esab_matter(network):
    """Shrinks a SEM's features until the norm's epsilon no longer vanishes, and returns it."""
    sem = network.unimix[0].se_block[1]
    for parameter in (*sem.pointwise.parameters(), *sem.ccm.parameters()):
        parameter.mul_(3e-3)
    network.tail[0].weight.mul_(30)
    return sem


def answer_key(network, images):
    return Plain(copy.deepcopy(network).double())(images.double())


def gap(a, b):
    assert a.shape == b.shape
    return float((torch.as_tensor(a).double() - torch.as_tensor(b).double()).abs().max())


def checkpoint(network, path="net.pth"):
    torch.save({"params": network.state_dict()}, path)
    return path


def pairs(data, name="Photos", scale=2, lmdb=False):
    return {
        "name": name,
        "type": "PairedImageDataset",
        "dataroot_gt": str(data / ("HR.lmdb" if lmdb else "HR")),
        "dataroot_lq": str(
            data / (f"LR_bicubic_X{scale}.lmdb" if lmdb else f"LR_bicubic/X{scale}")
        ),
        "filename_tmpl": f"{{}}x{scale}",
        "io_backend": {"type": "lmdb" if lmdb else "disk"},
    }


def _write(options, changes, path):
    for keys, value in changes.items():
        *parents, last = keys.split("__")
        section = options
        for parent in parents:
            section = section[parent]
        section[last] = value
    Path(path).write_text(yaml.safe_dump(options, sort_keys=False))
    return path


def _common():
    psnr = {"type": "calculate_psnr", "crop_border": 2, "test_y_channel": True}
    return {
        "name": "run",
        "model_type": "SRModel",
        "scale": 2,
        "num_gpu": 0,
        "manual_seed": 3,
        "network_g": dict(SMALL_NETWORK),
        "path": {"resume_state": None},
        "val": {"val_freq": 4, "save_img": False, "metrics": {"psnr": psnr}},
    }


def train_file(data, file="train.yml", steps=8, **changes):
    """A run of a second or so. `train__ema_decay=0` changes that key."""
    loader = {"gt_size": 32, "batch_size_per_gpu": 2, "num_worker_per_gpu": 0}
    options = _common() | {
        "datasets": {
            "train": pairs(data, lmdb=True) | loader | {"use_hflip": True, "use_rot": True},
            "val": pairs(data, "Held"),
        },
        "train": {
            "total_iter": steps,
            "ema_decay": 0.999,
            "optim_g": {"type": "Adam", "lr": 0.002, "betas": [0.9, 0.99]},
            "scheduler": {"type": "CosineAnnealingRestartLR", "periods": [steps]},
            "pixel_opt": {"type": "L1Loss"},
            "fft_opt": {"type": "FFTLoss", "loss_weight": 0.05},
        },
        "logger": {"print_freq": 1, "save_checkpoint_freq": 4, "use_tb_logger": False},
    }
    return _write(options, changes, file)


def on(device):
    return {"num_gpu": int(device.type == "cuda"), "datasets__train__pin_memory": True}


def scoring_file(data, weights, file="test.yml", **changes):
    options = _common() | {"datasets": {"test_1": pairs(data, "Held")}}
    options["path"] = {"pretrain_network_g": weights and str(weights)}
    return _write(options, changes, file)


def saved(name="run", step="latest"):
    return torch.load(f"experiments/{name}/models/net_g_{step}.pth", weights_only=True)


def scores_of(name="run"):
    return json.loads(Path("results", name, "scores.json").read_text())


def weight_gap(a, b):
    sets = [key for key in ("params", "params_ema") if key in a]
    assert sets and all(a[key].keys() == b[key].keys() for key in sets)
    return max(gap(a[key][name], b[key][name]) for key in sets for name in a[key])


def logged_steps(text):
    return [int(step.replace(",", "")) for step in re.findall(r"iter: *([\d,]+), lr", text)]


def logged(text, name):
    return [float(value) for value in re.findall(rf"(?<![a-z]){name}: *\(?([-+.e\d]+)", text)]


def process(*words, **settings):
    words = [str(word) for word in words]
    done = subprocess.run(words, capture_output=True, text=True, timeout=500, **settings)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def python(script, *words, **settings):
    return process(sys.executable, "-c", script, *words, **settings)


def copy_of_the_package(folder):
    """With its built kernel. Returns the package, and an environment that imports it."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(REPOSITORY / "lmlt_arch", Path(folder, "lmlt_arch"), ignore=ignored)
    return package, os.environ | {"PYTHONPATH": str(Path(folder).resolve())}


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def tree(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def random_backbone(name, path):
    """Saves torchvision's "alexnet" or "vgg16" without its classifier, and returns its layers."""
    from torchvision.models import get_model

    with torch.device("meta"):
        layers = get_model(name).features
    for weight in layers.to_empty(device="cpu").parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight)
        else:
            torch.nn.init.normal_(weight, std=0.1)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(layers.state_dict(prefix="features."), path)
    return layers


def random_resnet(path):
    """Saves torchvision's ResNet-18, with batch norms that do something, and returns it."""
    from torchvision.models import resnet18

    network = resnet18(num_classes=1)
    network(torch.randn(4, 3, 32, 32))
    torch.save(network.state_dict(), path)
    return network.eval()


def resumed_gap(basicsr, file, *forced):
    """Trains a file of 8 iterations, and again from its state of iteration 4. Returns the gap
    between the two results, and the log of the first."""
    log = basicsr("train", "-opt", file, "--force_yml", "name=run", *forced)
    again = Path(shutil.copytree("experiments/run", "experiments/again"))
    for later in (*again.glob("*/*8.*"), again / "models/net_g_latest.pth"):
        later.unlink()
    text = basicsr("train", "-opt", file, "--auto_resume", "--force_yml", "name=again", *forced)
    assert logged_steps(text) == [5, 6, 7, 8]
    return weight_gap(saved(), saved("again")), log


def limit_memory(spare):
    """Lets this process allocate only that many more bytes, as `ulimit -d` would."""
    import resource

    limit = int(process_bytes("VmData") + spare)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
