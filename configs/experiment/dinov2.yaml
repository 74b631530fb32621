# @package _global_
# Your own data on a GPU, on DINOv2's features. docs/benchmarks.md has its accuracy.
defaults:
  - override /model: dinov2_s

weights: auto
precision: auto
autofit: true
model:
  shared_regressor: true
  frozen_stages: 3
augment:
  scales: [1.0]
  mosaic: 0.5  # autofit turns it off where it does not suit
  jitter: [0.8, 1.3]
  color: 0.15
train:
  epochs: 24
  min_steps: 1000
  batch_size: 4
  balance: true
  optimizer: muon
  base_lr: 1.5e-3
  base_batch_size: 4
  backbone_lr: 1.5e-4
  layer_decay: 0.8
  warmup_steps: 50
  ema_decay: 0.995
