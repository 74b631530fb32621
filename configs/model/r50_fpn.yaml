backbone: resnet50
dcn_stages: []
