backbone: resnet18
dcn_stages: []
fpn_channels: 64
head_channels: 256
min_size: 384
max_size: 640
first_stage: dense
rpn_nms_iou: 0.85
train_candidates: 1000
train_proposals: 200
test_proposals: 200
roi_pooling: deformable
cascade_ious: [0.5, 0.65]
roi_samples: 64
roi_positive_fraction: 0.5
iou_aware: true
box_loss: giou
voting_iou: 0.65
