# @package _global_
# MMDetection's 1x schedule. Add model=r50_fpn_dcn for DCNv2.
defaults:
  - override /model: r50_fpn
  - override /data: coco

weights: torchvision/IMAGENET1K_V1
model:
  train_norm_affine: true
  roi_sampling_ratio: 0
  train_proposals: 1000
data:
  workers: 4
augment:
  scales: [1.0]
train:
  epochs: 12
  batch_size: 16
  optimizer: sgd
  base_lr: 0.02
  base_batch_size: 16
  weight_decay: 1.0e-4
  norm_weight_decay: 1.0e-4
  clip_norm: null
  schedule: step  # drops after epochs 8 and 11 of 12
  warmup_steps: 500
