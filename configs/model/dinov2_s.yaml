# DINOv2's small vision transformer, with r18_dense's stages at twice the width. Needs `pip install timm`.
backbone: timm/vit_small_patch14_dinov2.lvd142m
dcn_stages: []
fpn_channels: 128
head_channels: 512
min_size: 480
max_size: 800
first_stage: dense
rpn_nms_iou: 0.85
train_candidates: 1000
train_proposals: 300
test_proposals: 300
roi_pooling: deformable
cascade_ious: [0.5, 0.65]
roi_samples: 96
roi_positive_fraction: 0.5
iou_aware: true
box_loss: giou
voting_iou: 0.65
