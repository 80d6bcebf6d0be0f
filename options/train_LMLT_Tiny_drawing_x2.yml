# yaml-language-server: $schema=./schema.json
name: LMLT_Tiny_drawing_x2
model_type: SRModel
scale: 2
num_gpu: 1  # for each process. Several GPUs are started with torchrun
manual_seed: 10

datasets:
  # basicsr prepare DRAWINGS --out datasets/drawings --scale 2 --lmdb
  train:
    name: drawings
    type: DamagedPhotoDataset
    dataroot_gt: datasets/drawings/HR.lmdb
    damage: {preset: drawing}  # to see it: basicsr damage -opt THIS_FILE -o pairs.png
    gt_size: 128
    gt_zoom: [0.45, 1]
    gt_recolour: 0.05
    patterns: 0.04
    use_hflip: true
    use_rot: true
    batch_size: 8  # in total: it is divided among the GPUs
    num_worker_per_gpu: 8
    dataset_enlarge_ratio: 100
    pin_memory: true
  val:
    name: held_out
    type: DamagedPhotoDataset
    dataroot_gt: datasets/drawings_held_out
    damage: {preset: drawing, clean: 0}

network_g:
  type: LMLT
  dim: 36
  n_blocks: 8
  ffn_scale: 2.0
  upscaling_factor: 2

path:
  pretrain_network_g: LMLT_Tiny_photo_x2

train:
  total_iter: 6000
  scheduler: {type: CosineAnnealingRestartLR, periods: [6000], eta_min: !!float 1e-6}
  warmup_iter: 30
  optim_g: {type: SOAP, lr: !!float 5e-4}
  ema_decay: 0.998
  precision: auto  # the half precision that the GPU has, or float32 on a CPU
  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  losses:
    - {type: InkLoss, loss_weight: 1.5}
    - {type: ResNetFeatureLoss, loss_weight: 1.5}  # ResNet-18 is downloaded for it, once
    - {type: TextureLoss, loss_weight: 0.2}
    - {type: FalseColourLoss, loss_weight: 0.2}
    - {type: LocalMeanLoss, scale: 2, loss_weight: 1.5}

val:
  val_freq: 500
  save_img: false
  metrics:
    resnet_distance: {type: calculate_resnet_distance}
    psnr: {type: calculate_psnr, crop_border: 2, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  use_tb_logger: true
