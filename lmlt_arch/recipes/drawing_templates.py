"""The option files that train the drawing weights."""

from pathlib import Path

from lmlt_arch.recipes.table import OWN_RECIPES, Recipe
from lmlt_arch.recipes.templates import DIVIDED, ONE_GPU, RESNET_DISTANCE, head_text, network_text
from lmlt_arch.weights.names import DRAWING, PHOTO

ITERATIONS = {2: 6000, 4: 8000}  # by scale


def drawing_files() -> dict[Path, str]:
    """Returns the text of each file, by its path under options/."""
    return {Path(f"train_{name}.yml"): _train(OWN_RECIPES[name]) for name in DRAWING.values()}


def _train(recipe: Recipe) -> str:
    scale = recipe.scale
    iterations = ITERATIONS[scale]
    return f"""\
{head_text(recipe, ONE_GPU)}
datasets:
  # basicsr prepare DRAWINGS --out datasets/drawings --scale {scale} --lmdb
  train:
    name: drawings
    type: DamagedPhotoDataset
    dataroot_gt: datasets/drawings/HR.lmdb
    damage: {{preset: drawing}}  # to see it: basicsr damage -opt THIS_FILE -o pairs.png
    gt_size: {64 * scale}
    gt_zoom: [{0.85 if scale == 4 else 0.45}, 1]
    gt_recolour: 0.05
    patterns: 0.04
    use_hflip: true
    use_rot: true
    batch_size: 8  {DIVIDED}
    num_worker_per_gpu: 8
    dataset_enlarge_ratio: 100
    pin_memory: true
  val:
    name: held_out
    type: DamagedPhotoDataset
    dataroot_gt: datasets/drawings_held_out
    damage: {{preset: drawing, clean: 0}}

{network_text(recipe)}
path:
  pretrain_network_g: {PHOTO[scale]}

train:
  total_iter: {iterations}
  scheduler: {{type: CosineAnnealingRestartLR, periods: [{iterations}], eta_min: !!float 1e-6}}
  warmup_iter: 30
  optim_g: {{type: SOAP, lr: !!float 5e-4}}
  ema_decay: 0.998
  precision: auto  # the half precision that the GPU has, or float32 on a CPU
  pixel_opt: {{type: L1Loss, loss_weight: 1.0}}
  losses:
    - {{type: InkLoss, loss_weight: 1.5}}
    - {{type: ResNetFeatureLoss, loss_weight: 1.5}}  # ResNet-18 is downloaded for it, once
    - {{type: TextureLoss, loss_weight: 0.2}}
    - {{type: FalseColourLoss, loss_weight: 0.2}}
    - {{type: LocalMeanLoss, scale: {scale}, loss_weight: 1.5}}

val:
  val_freq: 500
  save_img: false
  metrics:
{RESNET_DISTANCE}\
    psnr: {{type: calculate_psnr, crop_border: {scale}, test_y_channel: true}}

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  use_tb_logger: true
"""
