"""The option file of `basicsr finetune`, for each kind of weights that it can start from."""

import json
from pathlib import Path

from lmlt_arch.data.layout import FineTuningSet
from lmlt_arch.recipes.table import OWN_RECIPES, PUBLISHED, Recipe
from lmlt_arch.recipes.templates import DIVIDED, ONE_GPU, RESNET_DISTANCE, network_text
from lmlt_arch.weights.names import DRAWING, NAMES, PHOTO, SHARP

STARTS = {name: recipe for name, recipe in (OWN_RECIPES | PUBLISHED).items() if name in NAMES}

# The degradations that the start was trained on. Video codecs would need an extra.
_DAMAGE = {
    **dict.fromkeys(SHARP.values(), "{preset: sharp, video: ~, earlier: {video: ~}}"),
    **dict.fromkeys(DRAWING.values(), "{preset: drawing, video: ~, earlier: {video: ~}}"),
    **dict.fromkeys(PHOTO.values(), "{preset: faithful}"),
}
_CLEAN = "{clean: 1}"
_PERCEPTUAL = (*SHARP.values(), *DRAWING.values())


def fine_tuning_file(name: str, start: str, data: Path, iterations: int) -> str:
    """Returns the text for a run of that `name`. `data` holds its sets."""
    recipe = STARTS[start]
    damage = _DAMAGE.get(start, _CLEAN)
    train, replay, held_out, elsewhere = (
        json.dumps((data / each.value).as_posix(), ensure_ascii=False) for each in FineTuningSet
    )
    every = max(iterations // 4, 1)
    return f"""\
name: {json.dumps(name, ensure_ascii=False)}
model_type: SRModel
scale: {recipe.scale}
num_gpu: {ONE_GPU}
manual_seed: 10

datasets:
  train:
    name: train
    type: DamagedPhotoDataset
    dataroot_gt: [{train}, {replay}]
    sampling_weights: [1, 1]
    damage: &damage {damage}
    gt_size: {64 * recipe.scale}
    gt_zoom: [0.7, 1]
    gt_recolour: 0.15
    patterns: {0.15 if start in _DAMAGE else 0}
    batch_size: 4  {DIVIDED}
    num_worker_per_gpu: 1
  val:
    name: held_out
    type: DamagedPhotoDataset
    dataroot_gt: {held_out}
    damage: *damage
  val_2:
    name: elsewhere
    type: DamagedPhotoDataset
    dataroot_gt: {elsewhere}
    damage: *damage

{network_text(recipe)}
path:
  pretrain_network_g: {start}

train:
  total_iter: {iterations}
  scheduler: {{type: CosineAnnealingRestartLR, periods: [{iterations}], eta_min: !!float 1e-6}}
  warmup_iter: 20
  optim_g: {{type: SOAP, lr: !!float 2e-4}}
  ema_decay: 0.99
  # On the second set, the start's own results are the targets, so it keeps what it does elsewhere.
  replay: {{teacher: {start}, set: 1}}
{_losses(recipe)}
val:
  val_freq: {every}
  metrics:
{_metrics(recipe)}
logger:
  print_freq: 20
  save_checkpoint_freq: {every}
  use_tb_logger: false
"""


def _losses(recipe: Recipe) -> str:
    weights = {"L1Loss": 0.5, "FalseColourLoss": 0.5}
    if recipe.name in SHARP.values():
        weights |= {"ResNetFeatureLoss": 0.8, "TextureLoss": 0.1}
    if recipe.name in DRAWING.values():
        weights |= {"ResNetFeatureLoss": 2.0, "TextureLoss": 0.3, "InkLoss": 1.5}
    listed = (f"    - {{type: {loss}, loss_weight: {each}}}\n" for loss, each in weights.items())
    return "  pixel_opt: {type: LumaRMSELoss, loss_weight: 2.0}\n  losses:\n" + "".join(listed)


def _metrics(recipe: Recipe) -> str:
    """The first picks net_g_best.pth. PSNR alone would reward sharp weights for going soft."""
    psnr = (
        f"    psnr: {{type: calculate_psnr, crop_border: {recipe.scale}, test_y_channel: true}}\n"
    )
    return RESNET_DISTANCE + psnr if recipe.name in _PERCEPTUAL else psnr
