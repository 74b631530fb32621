# For the demo and for tests: it trains from scratch on a CPU in minutes.
backbone: resnet10
stem_channels: 16
dcn_stages: [4, 5]
fpn_channels: 32
head_channels: 128
min_size: 128
max_size: 213
anchor_sizes: [16, 32, 48, 96, 192]
rpn_samples: 64
roi_samples: 32
train_candidates: 200
train_proposals: 100
test_candidates: 200
test_proposals: 100
