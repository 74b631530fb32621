# @package _global_
# Your own data, for the fastest model on a CPU: MobileNetV4. docs/benchmarks.md has its accuracy and latency.
defaults:
  - override /model: mobile

weights: imagenet
precision: auto
autofit: true
model:
  shared_regressor: true
augment:
  scales: [1.0]
  mosaic: 0.8  # autofit turns it off where it does not suit
train:
  epochs: 18
  batch_size: 4
  balance: true
  optimizer: muon
  base_lr: 2.0e-3
  base_batch_size: 4
  backbone_lr: 5.0e-4
  warmup_steps: 30
