# What `detector COMMAND --help` listed in each release: keys with their defaults, then presets.
# A key without a value defaults to the checkpoint's.
"0.1":
  train: >-
    weights=auto precision=fp16 device=auto seed=0 output=null resume=null compile=false compile_backend=inductor
    data.train=null data.val=null data.images=null data.val_images=null data.root=null data.generate=null data.exif=auto
    data.skip_unreadable=false data.workers=2 data.val_batch_size=4 augment.flip=0.5
    augment.scales=[0.8,0.85,0.9,0.95,1] augment.color=0 augment.jitter=null train.epochs=12 train.steps=null
    train.batch_size=4 train.micro_batch=null train.optimizer=adamw train.lr=null train.base_lr=0.0001
    train.base_batch_size=4 train.momentum=0.9 train.weight_decay=0.05 train.norm_weight_decay=0 train.clip_norm=10
    train.schedule=cosine train.warmup_steps=50 train.lr_drops=[0.666667,0.916667] train.loss_scale=4096
    train.ema_decay=null train.eval_every=null train.val_loss=false train.patience=null train.checkpoint_every=500
    train.log_every=20 model.backbone=resnet50 model.stem_channels=64 model.dcn_stages=[3,4,5] model.dcn_version=2
    model.norm=null model.norm_eps=1e-05 model.train_norm_affine=false model.frozen_stages=null model.fpn_channels=256
    model.head_channels=1024 model.min_size=800 model.max_size=1333 model.image_mean=[0.485,0.456,0.406]
    model.image_std=[0.229,0.224,0.225] model.score_threshold=0.05 model.nms_iou=0.5 model.max_detections=100
    model.anchor_sizes=[32,64,128,256,512] model.anchor_ratios=[0.5,1,2] model.rpn_negative_iou=0.3
    model.rpn_positive_iou=0.7 model.rpn_samples=256 model.rpn_positive_fraction=0.5 model.rpn_nms_iou=0.7
    model.train_candidates=2000 model.train_proposals=2000 model.test_candidates=1000 model.test_proposals=1000
    model.roi_size=7 model.roi_sampling_ratio=2 model.roi_aligned=true model.roi_negative_iou=0.5
    model.roi_positive_iou=0.5 model.roi_samples=512 model.roi_positive_fraction=0.25 model.box_loss=l1
    experiment=coco_1x experiment=coco_1x_adamw experiment=demo experiment=lite model=r18_lite model=r18_lite_dcn
    model=r50_fpn model=r50_fpn_dcn model=tiny data=coco
  eval: >-
    checkpoint=null precision=null device=auto output=null detections=null data.train=null data.val=null
    data.images=null data.val_images=null data.root=null data.generate=null data.exif=auto data.skip_unreadable=false
    data.workers=2 data.val_batch_size=4 model.backbone=resnet50 model.stem_channels=64 model.dcn_stages=[3,4,5]
    model.dcn_version=2 model.norm=null model.norm_eps=1e-05 model.train_norm_affine=false model.frozen_stages=null
    model.fpn_channels=256 model.head_channels=1024 model.min_size=800 model.max_size=1333
    model.image_mean=[0.485,0.456,0.406] model.image_std=[0.229,0.224,0.225] model.score_threshold=0.05
    model.nms_iou=0.5 model.max_detections=100 model.anchor_sizes=[32,64,128,256,512] model.anchor_ratios=[0.5,1,2]
    model.rpn_negative_iou=0.3 model.rpn_positive_iou=0.7 model.rpn_samples=256 model.rpn_positive_fraction=0.5
    model.rpn_nms_iou=0.7 model.train_candidates=2000 model.train_proposals=2000 model.test_candidates=1000
    model.test_proposals=1000 model.roi_size=7 model.roi_sampling_ratio=2 model.roi_aligned=true
    model.roi_negative_iou=0.5 model.roi_positive_iou=0.5 model.roi_samples=512 model.roi_positive_fraction=0.25
    model.box_loss=l1 data=coco
  predict: >-
    checkpoint=null precision=null device=auto output=null source=null pictures=true draw_threshold=null data.train=null
    data.val=null data.images=null data.val_images=null data.root=null data.generate=null data.exif=auto
    data.skip_unreadable=false data.workers=2 data.val_batch_size=4 model.backbone=resnet50 model.stem_channels=64
    model.dcn_stages=[3,4,5] model.dcn_version=2 model.norm=null model.norm_eps=1e-05 model.train_norm_affine=false
    model.frozen_stages=null model.fpn_channels=256 model.head_channels=1024 model.min_size=800 model.max_size=1333
    model.image_mean=[0.485,0.456,0.406] model.image_std=[0.229,0.224,0.225] model.score_threshold=0.05
    model.nms_iou=0.5 model.max_detections=100 model.anchor_sizes=[32,64,128,256,512] model.anchor_ratios=[0.5,1,2]
    model.rpn_negative_iou=0.3 model.rpn_positive_iou=0.7 model.rpn_samples=256 model.rpn_positive_fraction=0.5
    model.rpn_nms_iou=0.7 model.train_candidates=2000 model.train_proposals=2000 model.test_candidates=1000
    model.test_proposals=1000 model.roi_size=7 model.roi_sampling_ratio=2 model.roi_aligned=true
    model.roi_negative_iou=0.5 model.roi_positive_iou=0.5 model.roi_samples=512 model.roi_positive_fraction=0.25
    model.box_loss=l1
  export: >-
    checkpoint=null format=safetensors dtype=fp32 output=null model.backbone=resnet50 model.stem_channels=64
    model.dcn_stages=[3,4,5] model.dcn_version=2 model.norm=null model.norm_eps=1e-05 model.train_norm_affine=false
    model.frozen_stages=null model.fpn_channels=256 model.head_channels=1024 model.min_size=800 model.max_size=1333
    model.image_mean=[0.485,0.456,0.406] model.image_std=[0.229,0.224,0.225] model.score_threshold=0.05
    model.nms_iou=0.5 model.max_detections=100 model.anchor_sizes=[32,64,128,256,512] model.anchor_ratios=[0.5,1,2]
    model.rpn_negative_iou=0.3 model.rpn_positive_iou=0.7 model.rpn_samples=256 model.rpn_positive_fraction=0.5
    model.rpn_nms_iou=0.7 model.train_candidates=2000 model.train_proposals=2000 model.test_candidates=1000
    model.test_proposals=1000 model.roi_size=7 model.roi_sampling_ratio=2 model.roi_aligned=true
    model.roi_negative_iou=0.5 model.roi_positive_iou=0.5 model.roi_samples=512 model.roi_positive_fraction=0.25
    model.box_loss=l1
  check-data: >-
    weights=auto precision=fp16 device=auto seed=0 output=null resume=null compile=false compile_backend=inductor
    data.train=null data.val=null data.images=null data.val_images=null data.root=null data.generate=null data.exif=auto
    data.skip_unreadable=false data.workers=2 data.val_batch_size=4 augment.flip=0.5
    augment.scales=[0.8,0.85,0.9,0.95,1] augment.color=0 augment.jitter=null train.epochs=12 train.steps=null
    train.batch_size=4 train.micro_batch=null train.optimizer=adamw train.lr=null train.base_lr=0.0001
    train.base_batch_size=4 train.momentum=0.9 train.weight_decay=0.05 train.norm_weight_decay=0 train.clip_norm=10
    train.schedule=cosine train.warmup_steps=50 train.lr_drops=[0.666667,0.916667] train.loss_scale=4096
    train.ema_decay=null train.eval_every=null train.val_loss=false train.patience=null train.checkpoint_every=500
    train.log_every=20 model.backbone=resnet50 model.stem_channels=64 model.dcn_stages=[3,4,5] model.dcn_version=2
    model.norm=null model.norm_eps=1e-05 model.train_norm_affine=false model.frozen_stages=null model.fpn_channels=256
    model.head_channels=1024 model.min_size=800 model.max_size=1333 model.image_mean=[0.485,0.456,0.406]
    model.image_std=[0.229,0.224,0.225] model.score_threshold=0.05 model.nms_iou=0.5 model.max_detections=100
    model.anchor_sizes=[32,64,128,256,512] model.anchor_ratios=[0.5,1,2] model.rpn_negative_iou=0.3
    model.rpn_positive_iou=0.7 model.rpn_samples=256 model.rpn_positive_fraction=0.5 model.rpn_nms_iou=0.7
    model.train_candidates=2000 model.train_proposals=2000 model.test_candidates=1000 model.test_proposals=1000
    model.roi_size=7 model.roi_sampling_ratio=2 model.roi_aligned=true model.roi_negative_iou=0.5
    model.roi_positive_iou=0.5 model.roi_samples=512 model.roi_positive_fraction=0.25 model.box_loss=l1
    experiment=coco_1x experiment=coco_1x_adamw experiment=demo experiment=lite model=r18_lite model=r18_lite_dcn
    model=r50_fpn model=r50_fpn_dcn model=tiny data=coco
  doctor: >-
    device=auto
"0.2":
  train: >-
    weights=auto autofit=false precision=fp16 device=auto seed=0 output=null resume=null deterministic=false
    cuda_graph=auto compile=false compile_backend=inductor data.train=null data.val=null data.images=null
    data.val_images=null data.root=null data.generate=null data.rename=null data.classes=null data.crowds=ignore
    data.holdout=name data.encoding=null data.exif=auto data.skip_unreadable=false data.workers=null
    data.val_batch_size=4 augment.flip=0.5 augment.vertical_flip=0 augment.rotate90=0
    augment.scales=[0.8,0.85,0.9,0.95,1] augment.start_scale=1 augment.color=0 augment.jitter=null train.epochs=12
    train.steps=null train.min_steps=0 train.batch_size=4 train.micro_batch=null train.balance=false
    train.optimizer=adamw train.lr=null train.base_lr=0.0001 train.base_batch_size=4 train.momentum=0.9
    train.weight_decay=0.05 train.norm_weight_decay=0 train.clip_norm=10 train.schedule=cosine train.warmup_steps=50
    train.lr_drops=[0.666667,0.916667] train.loss_scale=4096 train.ema_decay=null train.eval_every=null
    train.val_loss=false train.patience=null train.checkpoint_every=500 train.log_every=20 model.backbone=resnet50
    model.stem_channels=64 model.dcn_stages=[3,4,5] model.dcn_version=2 model.norm=null model.norm_eps=1e-05
    model.train_norm_affine=false model.frozen_stages=null model.frozen_statistics=true model.version=1
    model.head_norm=null model.cascade_ious=[] model.recompute=false model.fpn_channels=256 model.head_channels=1024
    model.min_size=800 model.max_size=1333 model.tile=null model.tile_overlap=0.25 model.image_mean=[0.485,0.456,0.406]
    model.image_std=[0.229,0.224,0.225] model.contrast=null model.score_threshold=0.05 model.nms_iou=0.5
    model.agnostic_nms=false model.max_detections=100 model.anchor_sizes=[32,64,128,256,512]
    model.anchor_ratios=[0.5,1,2] model.rpn_negative_iou=0.3 model.rpn_positive_iou=0.7 model.rpn_samples=256
    model.rpn_positive_fraction=0.5 model.rpn_nms_iou=0.7 model.train_candidates=2000 model.train_proposals=2000
    model.test_candidates=1000 model.test_proposals=1000 model.roi_size=7 model.roi_sampling_ratio=2
    model.roi_aligned=true model.roi_negative_iou=0.5 model.roi_positive_iou=0.5 model.roi_samples=512
    model.roi_positive_fraction=0.25 model.shared_regressor=false model.box_loss=l1 experiment=coco_1x
    experiment=coco_1x_adamw experiment=demo experiment=finetune experiment=lite experiment=quick model=r18_lite
    model=r18_lite_dcn model=r50_fpn model=r50_fpn_dcn model=r50_fpn_v2 model=r50_fpn_v2_dcn model=tiny data=coco
  eval: >-
    checkpoint=null precision=null device=auto output=null detections=null numbering=auto data.train=null data.val=null
    data.images=null data.val_images=null data.root=null data.rename=null data.classes=null data.crowds=ignore
    data.holdout=name data.encoding=null data.exif=auto data.skip_unreadable=false data.workers=null
    data.val_batch_size=4 model.min_size model.max_size model.tile model.tile_overlap model.contrast
    model.score_threshold model.nms_iou model.agnostic_nms model.max_detections model.rpn_nms_iou model.test_candidates
    model.test_proposals data=coco
  predict: >-
    checkpoint=null precision=null device=auto output=null source=null pictures=true labels=null draw_threshold=null
    data.exif=auto data.workers=null model.min_size model.max_size model.tile model.tile_overlap model.contrast
    model.score_threshold model.nms_iou model.agnostic_nms model.max_detections model.rpn_nms_iou model.test_candidates
    model.test_proposals
  export: >-
    checkpoint=null format=safetensors dtype=fp32 output=null batch=false model.min_size model.max_size model.tile
    model.tile_overlap model.contrast model.score_threshold model.nms_iou model.agnostic_nms model.max_detections
    model.rpn_nms_iou model.test_candidates model.test_proposals
  check-data: >-
    seed=0 output=null data.train=null data.val=null data.images=null data.val_images=null data.root=null
    data.generate=null data.rename=null data.classes=null data.crowds=ignore data.holdout=name data.encoding=null
    data.exif=auto data.skip_unreadable=false model.min_size=800 model.max_size=1333 model.tile=null
    model.max_detections=100 model.anchor_sizes=[32,64,128,256,512] model.anchor_ratios=[0.5,1,2] experiment=coco_1x
    experiment=coco_1x_adamw experiment=demo experiment=finetune experiment=lite experiment=quick model=r18_lite
    model=r18_lite_dcn model=r50_fpn model=r50_fpn_dcn model=r50_fpn_v2 model=r50_fpn_v2_dcn model=tiny data=coco
  doctor: >-
    device=auto
