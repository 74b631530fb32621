# @package _global_
# coco_1x with AdamW, from timm's a1 weights.
defaults:
  - coco_1x
  - _self_

weights: imagenet
train:
  optimizer: adamw
  base_lr: 2.0e-4
  weight_decay: 0.05
  norm_weight_decay: 0.0
