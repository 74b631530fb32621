# These files hold choices only. `detector train --help` lists every key with its default.
# A new run that names no experiment takes that of its weights' run, or else finetune, or quick without a GPU.
defaults:
  - _self_
  - model: null
  - data: null
  - experiment: null
