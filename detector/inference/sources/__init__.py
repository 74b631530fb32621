"""Where the predictor's images come from: files, videos, a split or a Python program."""
