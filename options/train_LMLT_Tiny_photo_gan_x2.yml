# yaml-language-server: $schema=./schema.json
name: LMLT_Tiny_photo_gan_x2
model_type: SRGANModel
scale: 2
num_gpu: 1  # for each process. Several GPUs are started with torchrun
manual_seed: 10

datasets:
  # basicsr prepare PHOTOS --out datasets/photos --scale 2 --lmdb
  train:
    name: photos
    type: DamagedPhotoDataset
    dataroot_gt: datasets/photos/HR.lmdb  # or a folder, which is slower
    damage: {preset: sharp}  # to see it: basicsr damage -opt THIS_FILE -o pairs.png
    gt_size: 128
    gt_zoom: [0.6, 1]
    gt_recolour: 0.15
    gt_contrast: 0.05
    patterns: 0.1
    use_hflip: true
    use_rot: true
    batch_size: 32  # in total: it is divided among the GPUs
    num_worker_per_gpu: 8
    dataset_enlarge_ratio: 100
    pin_memory: true
  val:
    name: Set5_damaged
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set5/HR
    damage: {preset: sharp, clean: 0}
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

network_d: {type: ResNetFeatureDiscriminator}  # ResNet-18 is downloaded for it, once

path:
  # The shipped weights. Yours are in experiments/LMLT_Tiny_photo_x2/models.
  pretrain_network_g: LMLT_Tiny_photo_x2

train:
  total_iter: 10000
  scheduler: {type: CosineAnnealingRestartLR, periods: [10000], eta_min: !!float 1e-6}
  warmup_iter: 30
  optim_g: {type: SOAP, lr: !!float 1e-3}
  ema_decay: 0.998
  precision: auto  # the half precision that the GPU has, or float32 on a CPU
  optim_d: {type: Adam, lr: !!float 1e-3, betas: [0.5, 0.99]}
  pixel_opt: {type: LumaRMSELoss, loss_weight: 2.0}
  gan_opt: {type: GANLoss, gan_type: vanilla, loss_weight: 0.05}
  losses:
    - {type: ResNetFeatureLoss, loss_weight: 1.0}
    - {type: LocalMeanLoss, scale: 2, loss_weight: 2.0}
    - {type: FalseColourLoss, loss_weight: 0.5}
    - {type: TextureLoss, loss_weight: 0.2}

val:
  val_freq: 2000
  save_img: false
  metrics:
    resnet_distance: {type: calculate_resnet_distance}
    psnr: {type: calculate_psnr, crop_border: 2, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 2, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 1000
  use_tb_logger: true
