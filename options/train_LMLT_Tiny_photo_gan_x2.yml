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
    damage: {preset: strong}  # to see it: basicsr damage -opt THIS_FILE -o pairs.png
    gt_size: 128
    gt_zoom: [0.5, 1]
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
    damage: {preset: strong, clean: 0}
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

network_d: {type: UNetDiscriminatorSN, num_in_ch: 3, num_feat: 64, skip_connection: true}

path:
  # The shipped weights. Yours are in experiments/LMLT_Tiny_photo_x2/models.
  pretrain_network_g: LMLT_Tiny_photo_x2

train:
  total_iter: 50000
  scheduler: {type: CosineAnnealingRestartLR, periods: [50000], eta_min: !!float 1e-6}
  ema_decay: 0.999
  precision: bfloat16  # on most CPUs, float32 is faster
  micro_batch_size: ~  # if the batch does not fit, it runs in parts of this size
  optim_g: {type: Adam, lr: !!float 1e-4, betas: [0.9, 0.99]}
  optim_d: {type: Adam, lr: !!float 1e-4, betas: [0.9, 0.99]}
  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  fft_opt: {type: FFTLoss, loss_weight: 0.05}
  perceptual_opt:  # torchvision downloads VGG-19 for it, once
    type: PerceptualLoss
    layer_weights: {conv1_2: 0.1, conv2_2: 0.1, conv3_4: 1, conv4_4: 1, conv5_4: 1}
    vgg_type: vgg19
    perceptual_weight: 1.0
  gan_opt: {type: GANLoss, gan_type: vanilla, loss_weight: 0.1}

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
