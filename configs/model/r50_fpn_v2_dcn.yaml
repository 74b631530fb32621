backbone: resnet50
version: 2
dcn_stages: [3, 4, 5]
