"""Print the device and the versions in one line. It runs as a command, since a broken PyTorch may crash or hang."""

import os
import platform

import torch
import torchvision

if __name__ == "__main__":
    device = f"no GPU in use, {os.cpu_count()} {platform.machine()} cores"
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        device = f"{card.name}, compute capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    print(
        f"{device}; Python {platform.python_version()}, torch {torch.__version__}, "
        f"torchvision {torchvision.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    )
