# @package _global_
# ResNet-18 on small images: minutes on a laptop's CPU for a few hundred of them.
defaults:
  - override /model: r18_lite

weights: imagenet
augment:
  scales: [1.0]
train:
  epochs: 6
  batch_size: 4
  base_lr: 5.0e-4
  base_batch_size: 4
  warmup_steps: 30
  clip_norm: null
