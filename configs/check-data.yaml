# Takes the keys of train, so that a training command line can be checked as it is.
defaults:
  - train
