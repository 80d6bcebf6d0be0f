"""Writes recipes out as plain, self-contained BasicSR option files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lmlt_arch.data.layout import BENCHMARKS
from lmlt_arch.recipes.table import BATCH, FFT_WEIGHT, FINAL_LR, PREPARE_DIV2K, Recipe
from lmlt_arch.weights.names import BODIES

SCHEMA_FILE = Path(__file__).with_name("schema.json")  # tools/option_schema.py writes it
ONE_GPU = "1  # for each process. Several GPUs are started with torchrun"
DIVIDED = "# in total: it is divided among the GPUs"
RESNET_DISTANCE = "    resnet_distance: {type: calculate_resnet_distance}\n"  # under val.metrics


def option_files(recipes: Iterable[Recipe], fork_loss: str | None = None) -> dict[Path, str]:
    """Returns each file's text by its path. A `fork_loss` holds both terms of the recipe."""
    files = {}
    for recipe in recipes:
        folder = Path("ablations" if recipe.ablation else "")
        files[folder / f"train_{recipe.name}.yml"] = _train(recipe, fork_loss)
        files[folder / f"test_{recipe.name}.yml"] = _test(recipe, fork_loss is not None)
    return files


def with_schema(files: dict[Path, str]) -> dict[Path, str]:
    """Adds the JSON schema to the option files, and to each a line that shows editors the way."""
    marked = {Path(SCHEMA_FILE.name): SCHEMA_FILE.read_text()}
    for path, text in files.items():
        upward = "../" * len(path.parent.parts) or "./"
        marked[path] = f"# yaml-language-server: $schema={upward}{SCHEMA_FILE.name}\n{text}"
    return marked


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def head_text(recipe: Recipe, gpus: str = "auto") -> str:
    return f"""\
{f"# {recipe.ablation}{chr(10)}" if recipe.ablation else ""}name: {recipe.name}
model_type: SRModel
scale: {recipe.scale}
num_gpu: {gpus}
manual_seed: 10
"""


def network_text(recipe: Recipe) -> str:
    return "network_g:\n" + "".join(f"  {k}: {_value(v)}\n" for k, v in recipe.network_g.items())


def _benchmark(key: str, name: str, scale: int) -> str:
    return f"""\
  {key}:
    name: {name}
    type: PairedImageDataset
    dataroot_gt: datasets/benchmark/{name}/HR
    dataroot_lq: datasets/benchmark/{name}/LR_bicubic/X{scale}
    filename_tmpl: '{{}}x{scale}'
    io_backend: {{type: disk}}
"""


def metrics_text(scale: int, first: str = "") -> str:
    """`first` is the line of a metric that is to pick net_g_best.pth in place of PSNR."""
    return f"  metrics:\n{first}" + "".join(
        f"    {name}: {{type: calculate_{name}, crop_border: {scale}, test_y_channel: true}}\n"
        for name in ("psnr", "ssim")
    )


def _train(recipe: Recipe, fork_loss: str | None) -> str:
    s = recipe.scale
    weight = FFT_WEIGHT[recipe.kind]
    losses = f"""\
  pixel_opt: {{type: L1Loss, loss_weight: 1.0, reduction: mean}}
  fft_opt: {{type: FFTLoss, loss_weight: {weight}, reduction: mean}}"""
    ratio = 1
    gpus = ONE_GPU
    batch = f"batch_size: {BATCH}  {DIVIDED}"
    if fork_loss:
        gpus = "1  # without a GPU, a fork needs 0"
        batch = f"batch_size_per_gpu: {BATCH}  # divide it by the number of GPUs, if you take more"
        ratio = BATCH  # upstream drops the partial batch of each epoch, and so would end early
        losses = f"  pixel_opt: {{type: {fork_loss}, loss_weight: 1.0, fft_weight: {weight}}}"
    return f"""\
{head_text(recipe, gpus)}
datasets:
  # {PREPARE_DIV2K}{" --tiles" if fork_loss else ""}
  # The paper trains on DF2K: give that command Flickr2K's photos as well.
  train:
    name: DIV2K
    type: PairedImageDataset
    dataroot_gt: datasets/DIV2K/HR.lmdb
    dataroot_lq: datasets/DIV2K/LR_bicubic_X{s}.lmdb
    filename_tmpl: '{{}}x{s}'
    io_backend: {{type: lmdb}}
    gt_size: {64 * s}
    use_hflip: true
    use_rot: true
    {batch}
    num_worker_per_gpu: 8
    dataset_enlarge_ratio: {ratio}
    pin_memory: true
{_benchmark("val", BENCHMARKS[0], s)}
{network_text(recipe)}
path:
  pretrain_network_g: ~
  strict_load_g: true
  resume_state: ~

train:
  total_iter: 500000
  warmup_iter: -1
  ema_decay: 0.999
  optim_g:
    type: Adam
    lr: !!float 1e-3
    betas: [0.9, 0.99]
    weight_decay: 0
  scheduler:
    type: CosineAnnealingRestartLR
    periods: [500000]
    restart_weights: [1]
    eta_min: !!float {FINAL_LR[recipe.kind]}
{losses}

val:
  val_freq: 5000
  save_img: false
{metrics_text(s)}
logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  use_tb_logger: true
"""


def _test(recipe: Recipe, for_fork: bool) -> str:
    # A fork's own test.py stops at an absent set, and Manga109 cannot be downloaded.
    names = BENCHMARKS[:-1] if for_fork else BENCHMARKS
    sets = "".join(_benchmark(f"test_{i}", name, recipe.scale) for i, name in enumerate(names, 1))
    key = "  param_key_g: params_ema\n" if for_fork else ""
    if recipe.name in BODIES and not for_fork:
        key = f"  fallback_network_g: {recipe.name}  # until you train it: ours, adapted from x3\n"
    return f"""\
{head_text(recipe)}
datasets:
{sets}
{network_text(recipe)}
path:
  pretrain_network_g: {recipe.weights.as_posix()}
{key}  strict_load_g: true

val:
  save_img: true
  suffix: ~
{metrics_text(recipe.scale)}"""
