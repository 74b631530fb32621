# @package _global_
# Draws a set of shapes and trains from scratch, with no download.
defaults:
  - override /model: tiny

weights: null
data:
  generate: shapes
  workers: 0
augment:
  scales: [1.0]
train:
  epochs: 6
  batch_size: 8
  base_lr: 2.0e-3
  base_batch_size: 8
  eval_every: 128
