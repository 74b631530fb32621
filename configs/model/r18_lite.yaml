backbone: resnet18
dcn_stages: []
fpn_channels: 64
head_channels: 256
roi_samples: 128
min_size: 320
max_size: 533
