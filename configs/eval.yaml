# Needs data.val, and checkpoint or detections. `detector eval --help` lists every key.
defaults:
  - _self_
  - data: null
