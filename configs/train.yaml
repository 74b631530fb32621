# These files hold choices only. `detector train --help` lists every key with its default.
# With no choice at all: fine-tune r50_fpn_dcn from the COCO weights on data.train.
defaults:
  - _self_
  - model: null
  - data: null
  - experiment: null
