# yaml-language-server: $schema=./schema.json
name: LMLT_Tiny_photo_x2
model_type: SRModel
scale: 2
num_gpu: 1  # for each process. Several GPUs are started with torchrun
manual_seed: 10

datasets:
  # basicsr prepare PHOTOS --out datasets/photos --scale 2 --lmdb
  train:
    name: photos
    type: DamagedPhotoDataset
    dataroot_gt: datasets/photos/HR.lmdb  # or a folder, which is slower
    damage: {preset: faithful}  # to see it: basicsr damage -opt THIS_FILE -o pairs.png
    gt_size: 128
    gt_zoom: [0.6, 1]
    gt_recolour: 0.15
    gt_contrast: 0.05
    patterns: 0.1
    use_hflip: true
    use_rot: true
    batch_size: 64  # in total: it is divided among the GPUs
    num_worker_per_gpu: 8
    dataset_enlarge_ratio: 100
    pin_memory: true
  val:
    name: Set5_damaged
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set5/HR
    damage: {preset: faithful, clean: 0}
  val_2:
    name: Set5_clean
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set5/HR
    damage: {clean: 1}

network_g:
  type: LMLT
  dim: 36
  n_blocks: 8
  ffn_scale: 2.0
  upscaling_factor: 2

path:
  pretrain_network_g: experiments/pretrained_models/LMLT_Tiny_x2.pth

train:
  total_iter: 10000
  scheduler: {type: CosineAnnealingRestartLR, periods: [10000], eta_min: !!float 1e-6}
  warmup_iter: 30
  optim_g: {type: SOAP, lr: !!float 1e-3}
  ema_decay: 0.998
  precision: auto  # the half precision that the GPU has, or float32 on a CPU
  pixel_opt: {type: LumaRMSELoss, loss_weight: 1.0}
  teacher_input: clean
  losses:
    - {type: L1Loss, loss_weight: 0.25}
    - {type: FalseColourLoss, loss_weight: 0.1}
    # What the published weights make of the clean input, so that a short run unlearns little.
    - {type: LumaRMSELoss, name: taught, teacher: experiments/pretrained_models/LMLT_Tiny_x2.pth}

val:
  val_freq: 2000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 2, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 2, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 1000
  use_tb_logger: true
