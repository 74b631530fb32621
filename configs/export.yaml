# Needs checkpoint. `detector export --help` lists every key.
defaults:
  - _self_
  - data: null
