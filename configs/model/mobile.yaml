# r18_dense for a CPU's latency. Needs `pip install timm`.
backbone: timm/mobilenetv4_conv_small.e2400_r224_in1k
dcn_stages: []
train_norm_affine: true
frozen_stages: 0
fpn_channels: 64
head_channels: 256
min_size: 384
max_size: 640
first_stage: dense
rpn_nms_iou: 0.85
train_candidates: 1000
train_proposals: 200
test_proposals: 128
roi_size: 6
roi_sampling_ratio: 1  # ONNX Runtime's RoiAlign costs as much as the backbone at 2
cascade_ious: [0.5, 0.65]
roi_samples: 64
roi_positive_fraction: 0.5
iou_aware: true
box_loss: giou
voting_iou: 0.65
