# @package _global_
# Your own data on a CPU: ResNet-18 on small images, with Muon so that the new layers learn in few steps.
defaults:
  - override /model: r18_lite

weights: imagenet
precision: fp32
autofit: true
model:
  rpn_positive_iou: 0.6
  roi_positive_fraction: 0.5
augment:
  scales: [1.0]
train:
  epochs: 5
  batch_size: 4
  optimizer: muon
  base_lr: 2.0e-3
  base_batch_size: 4
  warmup_steps: 10
