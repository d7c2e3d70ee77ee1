"""Exports a small convolutional net with random weights, pictures to calibrate it, and one more."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()),
    *(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.ReLU6(), nn.Conv2d(8, 16, 1), nn.ReLU()),
    *(nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
    *(nn.Flatten(), nn.Linear(32, 10), nn.Softmax(-1)),
).eval()
for weight in (x for x in model.parameters() if x.dim() > 1):
    nn.init.kaiming_normal_(weight)
picture = torch.rand(1, 1, 28, 28)
torch.export.save(torch.export.export(model, (picture,)), "tiny.pt2")
np.savez("pictures.npz", input=torch.rand(32, 1, 1, 28, 28))
pixels = ", ".join(map(str, picture.flatten().tolist()))
Path("picture.h").write_text(f"static const float picture[] = {{{pixels}}};\n")
print("eager:", *(model(picture)[0] * 1e6).int().tolist())
