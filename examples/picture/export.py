"""Saves ResNet-50 with its preparation of a picture, as classifier.pt2, and its labels.txt."""

from pathlib import Path

import torch
from torch.nn.functional import interpolate
from transformers import AutoModelForImageClassification

MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Classifier(torch.nn.Module):
    """From bytes of (height, width, 3) to the five likeliest classes."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, picture):
        x = (picture / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)
        x = interpolate(x.permute(2, 0, 1)[None], (224, 224), mode="bilinear")
        chances, classes = self.network(x).logits[0].softmax(0).topk(5)
        return chances, classes


def export(network, folder):
    sizes = {0: torch.export.Dim("height", min=8), 1: torch.export.Dim("width", min=8)}
    example = torch.zeros(300, 400, 3, dtype=torch.uint8)
    program = torch.export.export(Classifier(network).eval(), (example,), dynamic_shapes=[sizes])
    torch.export.save(program, folder / "classifier.pt2")
    labels = (name for _, name in sorted(network.config.id2label.items()))
    (folder / "labels.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")


if __name__ == "__main__":
    export(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), Path())
