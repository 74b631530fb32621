backbone: resnet50
dcn_stages: [3, 4, 5]
