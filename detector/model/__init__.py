"""Faster R-CNN with a feature pyramid, in a form where no tensor's shape depends on a value on the device.

Shapes: B images, C channels, L pyramid levels, A anchors per cell, N anchors per image, G ground-truth slots,
R proposals, S samples per image, K classes, D detections.
"""
