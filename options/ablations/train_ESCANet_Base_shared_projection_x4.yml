# yaml-language-server: $schema=../schema.json
# An ablation from Table 3 of the paper.
name: ESCANet_Base_shared_projection_x4
model_type: SRModel
scale: 4
num_gpu: 1  # for each process. Several GPUs are started with torchrun
manual_seed: 10

datasets:
  # basicsr prepare datasets/DIV2K/DIV2K_train_HR --out datasets/DIV2K --scale 2 3 4 --lmdb
  # The paper trains on DF2K: give that command Flickr2K's photos as well.
  train:
    name: DIV2K
    type: PairedImageDataset
    dataroot_gt: datasets/DIV2K/HR.lmdb
    dataroot_lq: datasets/DIV2K/LR_bicubic_X4.lmdb
    filename_tmpl: '{}x4'
    io_backend: {type: lmdb}
    gt_size: 256
    use_hflip: true
    use_rot: true
    batch_size: 64  # in total: it is divided among the GPUs
    num_worker_per_gpu: 8
    dataset_enlarge_ratio: 1
    pin_memory: true
  val:
    name: Set5
    type: PairedImageDataset
    dataroot_gt: datasets/benchmark/Set5/HR
    dataroot_lq: datasets/benchmark/Set5/LR_bicubic/X4
    filename_tmpl: '{}x4'
    io_backend: {type: disk}

network_g:
  type: ESCANet
  dim: 64
  n_blocks: 12
  expand_rate: 2.0
  layer_norm: true
  layout: split
  share_projection: true
  upscaling_factor: 4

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
    eta_min: !!float 1e-6
  pixel_opt: {type: L1Loss, loss_weight: 1.0, reduction: mean}
  fft_opt: {type: FFTLoss, loss_weight: 0.1, reduction: mean}

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 4, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 4, test_y_channel: true}

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  use_tb_logger: true
