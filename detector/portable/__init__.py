"""Running an exported detector with NumPy, Pillow and ONNX Runtime alone. An export ships this package as it is."""
