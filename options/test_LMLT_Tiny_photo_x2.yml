# yaml-language-server: $schema=./schema.json
name: LMLT_Tiny_photo_x2
model_type: SRModel
scale: 2
num_gpu: auto
manual_seed: 10

datasets:
  test_1:
    name: Set14_clean
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set14/HR
    damage: {clean: 1}
  test_2:
    name: Set14_jpeg
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set14/HR
    damage: {jpeg: {quality: 65}}
  test_3:
    name: Set14_noise
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set14/HR
    damage: {noise: {sigma: 7}}
  test_4:
    name: Set14_noise_jpeg
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set14/HR
    damage: {noise: {sigma: 4}, jpeg: {quality: 80}}
  test_5:
    name: Set14_webp
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set14/HR
    damage: {webp: {quality: 65}}
  test_6:
    name: Set14_blur
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set14/HR
    damage: {blur: {sigma: 0.5}, jpeg: {quality: 85}}
  test_7:
    name: Set14_strong_blur
    type: DamagedPhotoDataset
    dataroot_gt: datasets/benchmark/Set14/HR
    damage: {blur: {sigma: 0.75}, noise: {sigma: 5}, jpeg: {quality: 60}}

network_g:
  type: LMLT
  dim: 36
  n_blocks: 8
  ffn_scale: 2.0
  upscaling_factor: 2

path:
  pretrain_network_g: LMLT_Tiny_photo_x2

val:
  save_img: true
  metrics:
    psnr: {type: calculate_psnr, crop_border: 2, test_y_channel: true}
    ssim: {type: calculate_ssim, crop_border: 2, test_y_channel: true}
