# @package _global_
# Your own data on a GPU. It is the default recipe there.
defaults:
  - override /model: r50_fpn_v2_dcn

weights: auto
autofit: true
model:
  shared_regressor: true  # it starts as the mean of COCO's, where a new class's own would start from nothing
  cascade_ious: [0.5, 0.65]  # the second stage starts as a copy of COCO's
  voting_iou: 0.65
  aligned_masks: true  # with model.masks. COCO's weights bring torchvision's rounding, which coarsens small masks
train:
  min_steps: 3000
  balance: true
