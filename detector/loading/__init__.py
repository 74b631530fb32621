"""From a labelled set to training batches: samples, augmentation and their order."""
