# @package _global_
# Your own data on a GPU. It is the default of a new run that names no experiment, weights or model key.
defaults:
  - override /model: r50_fpn_v2_dcn

weights: auto
autofit: true
train:
  min_steps: 3000
