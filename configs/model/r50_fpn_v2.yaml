backbone: resnet50
version: 2
dcn_stages: []
