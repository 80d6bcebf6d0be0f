"""The option files of the photo weights: their two stages of training, and their test."""

from pathlib import Path

from lmlt_arch.recipes.table import OWN_RECIPES, Recipe
from lmlt_arch.recipes.templates import (
    DIVIDED,
    ONE_GPU,
    RESNET_DISTANCE,
    head_text,
    metrics_text,
    network_text,
)
from lmlt_arch.weights.names import PHOTO, WEIGHTS_FOLDER

ITERATIONS = 10_000
DEGRADATIONS = {
    "clean": "{clean: 1}",
    "jpeg": "{jpeg: {quality: 65}}",
    "noise": "{noise: {sigma: 7}}",
    "noise_jpeg": "{noise: {sigma: 4}, jpeg: {quality: 80}}",
    "webp": "{webp: {quality: 65}}",
    "blur": "{blur: {sigma: 0.5}, jpeg: {quality: 85}}",
    "strong_blur": "{blur: {sigma: 0.75}, noise: {sigma: 5}, jpeg: {quality: 60}}",
}


def photo_files() -> dict[Path, str]:
    """Returns the text of each file, by its path under options/."""
    files = {}
    for recipe in map(OWN_RECIPES.__getitem__, PHOTO.values()):
        gan = Recipe(recipe.name.replace("_x", "_gan_x"), recipe.scale, recipe.settings)
        files[Path(f"train_{recipe.name}.yml")] = _psnr_stage(recipe)
        files[Path(f"train_{gan.name}.yml")] = _gan_stage(gan, recipe)
        files[Path(f"test_{recipe.name}.yml")] = _test(recipe)
    return files


def _degraded_set(key: str, name: str, benchmark: str, degradation: str) -> str:
    return f"""\
  {key}:
    name: {name}
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/{benchmark}/HR
    damage: {degradation}
"""


def _datasets(scale: int, preset: str, batch: int) -> str:
    return f"""\
datasets:
  # basicsr prepare PHOTOS --out datasets/photos --scale {scale} --lmdb
  train:
    name: photos
    type: DamagedPhotoDataset
    dataroot_gt: datasets/photos/HR.lmdb  # or a folder, which is slower
    damage: {{preset: {preset}}}  # to see it: basicsr damage -opt THIS_FILE -o pairs.png
    gt_size: {64 * scale}
    gt_zoom: [0.6, 1]
    gt_recolour: 0.15
    gt_contrast: 0.05
    patterns: 0.1
    use_hflip: true
    use_rot: true
    batch_size: {batch}  {DIVIDED}
    num_worker_per_gpu: 8
    dataset_enlarge_ratio: 100
    pin_memory: true
{_degraded_set("val", "Set5_damaged", "Set5", f"{{preset: {preset}, clean: 0}}")}\
{_degraded_set("val_2", "Set5_clean", "Set5", DEGRADATIONS["clean"])}"""


def _schedule() -> str:
    return f"""\
  total_iter: {ITERATIONS}
  scheduler: {{type: CosineAnnealingRestartLR, periods: [{ITERATIONS}], eta_min: !!float 1e-6}}
  warmup_iter: 30
  optim_g: {{type: SOAP, lr: !!float 1e-3}}
  ema_decay: 0.998
  precision: auto  # the half precision that the GPU has, or float32 on a CPU"""


def _reports(scale: int, first_metric: str = "") -> str:
    return f"""\
val:
  val_freq: 2000
  save_img: false
{metrics_text(scale, first_metric)}
logger:
  print_freq: 100
  save_checkpoint_freq: 1000
  use_tb_logger: true
"""


def _psnr_stage(recipe: Recipe) -> str:
    published = (WEIGHTS_FOLDER / f"{recipe.name.replace('_photo', '')}.pth").as_posix()
    return f"""\
{head_text(recipe, ONE_GPU)}
{_datasets(recipe.scale, "faithful", 64)}
{network_text(recipe)}
path:
  pretrain_network_g: {published}

train:
{_schedule()}
  pixel_opt: {{type: LumaRMSELoss, loss_weight: 1.0}}
  teacher_input: clean
  losses:
    - {{type: L1Loss, loss_weight: 0.25}}
    - {{type: FalseColourLoss, loss_weight: 0.1}}
    # What the published weights make of the clean input, so that a short run unlearns little.
    - {{type: LumaRMSELoss, name: taught, teacher: {published}}}

{_reports(recipe.scale)}"""


def _gan_stage(recipe: Recipe, first_stage: Recipe) -> str:
    return f"""\
{head_text(recipe, ONE_GPU).replace("SRModel", "SRGANModel")}
{_datasets(recipe.scale, "sharp", 32)}
{network_text(recipe)}
network_d: {{type: ResNetFeatureDiscriminator}}  # ResNet-18 is downloaded for it, once

path:
  # The shipped weights. Yours are in experiments/{first_stage.name}/models.
  pretrain_network_g: {first_stage.name}

train:
{_schedule()}
  optim_d: {{type: Adam, lr: !!float 1e-3, betas: [0.5, 0.99]}}
  pixel_opt: {{type: LumaRMSELoss, loss_weight: 2.0}}
  gan_opt: {{type: GANLoss, gan_type: vanilla, loss_weight: 0.05}}
  losses:
    - {{type: ResNetFeatureLoss, loss_weight: 1.0}}
    - {{type: LocalMeanLoss, scale: {recipe.scale}, loss_weight: 2.0}}
    - {{type: FalseColourLoss, loss_weight: 0.5}}
    - {{type: TextureLoss, loss_weight: 0.2}}

{_reports(recipe.scale, RESNET_DISTANCE)}"""  # a GAN lowers PSNR


def _test(recipe: Recipe) -> str:
    sets = (
        _degraded_set(f"test_{index}", f"Set14_{kind}", "Set14", degradation)
        for index, (kind, degradation) in enumerate(DEGRADATIONS.items(), 1)
    )
    return f"""\
{head_text(recipe)}
datasets:
{"".join(sets)}
{network_text(recipe)}
path:
  pretrain_network_g: {recipe.name}

val:
  save_img: true
{metrics_text(recipe.scale)}"""
