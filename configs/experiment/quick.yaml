# @package _global_
# Your own data on a CPU, where it is the default recipe: ResNet-18 on small images. docs/benchmarks.md has its accuracy.
defaults:
  - override /model: r18_dense

weights: imagenet
precision: auto
autofit: true
model:
  shared_regressor: true
  freeze_last_stage: true
augment:
  scales: [1.0]
  mosaic: 0.8  # autofit turns it off where it does not suit
train:
  epochs: 6
  batch_size: 4
  balance: true
  optimizer: muon
  base_lr: 2.0e-3
  base_batch_size: 4
  warmup_steps: 10
