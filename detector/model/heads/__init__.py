"""The second stage: the box stages, and the heads that add something to each box."""
