"""COCO's metrics and the analysis of errors, computed from annotations and detections."""
