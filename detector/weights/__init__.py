"""Checkpoints, pretrained weights and torchvision's layouts."""
