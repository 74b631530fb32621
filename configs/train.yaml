# These files hold choices only. `detector train --help` lists every key with its default.
# A new run that names no experiment, weights or other architecture takes experiment=finetune.
defaults:
  - _self_
  - model: null
  - data: null
  - experiment: null
