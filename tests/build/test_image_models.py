"""Models that convolve, small and with random weights: built from an export, and trained."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import run
from torch import nn

import opsmith as ops
from opsmith.cli.build import build
from opsmith.operators.modules import run_file

EXAMPLE = Path(__file__).parents[2] / "examples/picture"
ATTENDS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "mobilenet_v2": ({"depth_multiplier": 0.25}, (3, 32, 32)),
    "vit": ({**ATTENDS, "intermediate_size": 48, "image_size": 16, "patch_size": 4}, (3, 16, 16)),
    "whisper": (
        {**ATTENDS, "decoder_attention_heads": 2, "num_mel_bins": 8, "max_source_positions": 20},
        (8, 40),
    ),
}


def with_statistics(model, shape):
    """A fresh batch norm changes nothing, so folding it would go untested."""
    for module in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        module.momentum = 1.0
        nn.init.uniform_(module.weight, 0.5, 1.5), nn.init.normal_(module.bias, std=0.2)
    model.train()(torch.randn(16, *shape))
    return model.eval()


@pytest.mark.parametrize("kind", list(CONFIGS)[0 if "SWEEP" in os.environ else 2 :])
@torch.no_grad()
def test_built_models(kind, tmp_path):
    torch.manual_seed(0)
    options, shape = CONFIGS[kind]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    model = with_statistics(model.encoder if kind == "whisper" else model, shape)
    sizes = [{0: torch.export.Dim("batch", max=64)}]
    program = torch.export.export(model, (torch.randn(2, *shape),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "m.pt2")
    build(tmp_path / "dist", [tmp_path / "m.pt2"], target="native")
    for x in (torch.randn(batch, *shape) for batch in (1, 3)):
        got = ops.load(tmp_path / "dist").forward(x.numpy())
        np.testing.assert_allclose(
            got[0] if isinstance(got, tuple) else got, model(x)[0], atol=2e-3
        )


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (32, 40, 1), (272, 130, 0), (64, 64, 2)
        self.each = nn.ModuleList(nn.Conv2d(i, o, 3, padding=p, bias=False) for i, o, p in sizes)

    def forward(self, x):
        return [conv(x[:, : conv.in_channels]) for conv in self.each]


@pytest.mark.slow
@torch.no_grad()
def test_winograd_is_a_choice(tmp_path):
    torch.manual_seed(0)
    model, sizes = Convolutions(), [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)]
    program = torch.export.export(model, (torch.randn(2, 272, 12, 14),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "m.pt2")
    model.double()
    for winograd, error in ((False, 2e-6), (True, 1e-5)):
        build(tmp_path / "dist", [tmp_path / "m.pt2"], target="native", winograd=winograd)
        forward = ops.load(tmp_path / "dist").forward
        for x in (torch.randn(n, 272, *size) for n, *size in ((1, 14, 14), (3, 9, 30), (2, 4, 4))):
            for got, wanted in zip(forward(x.numpy()), model(x.double()), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=0, atol=error * wanted.abs().max())
        x = np.zeros((1, 272, 16, 16), "f4")
        x[0, 0, 7, 7] = -3.4e38  # "no data"
        plane = forward(x)[0][0, 0]
        assert (np.isfinite(plane).all() and np.count_nonzero(plane) == 9) != winograd


@pytest.mark.slow
@torch.no_grad()
def test_the_example_classifies_a_picture(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 128], depths=[1, 2], num_labels=9
    )
    network = with_statistics(transformers.ResNetForImageClassification(config), (3, 32, 32))
    example, dist = run_file(EXAMPLE / "export.py"), tmp_path / "dist"
    example["export"](network, tmp_path)
    build(dist, [tmp_path / "classifier.pt2"], name="classifier", target="native")
    main, archive = tmp_path / "main", dist / "libclassifier.a"
    run("cc", EXAMPLE / "main.c", f"-I{dist}", archive, "-lm", "-lpthread", "-o", main)
    command = (
        main,
        dist / "classifier.weights",
        tmp_path / "labels.txt",
        (path := tmp_path / "p.ppm"),
    )
    for height, width in ((40, 301), (250, 9)):
        picture = torch.randint(256, (height, width, 3), dtype=torch.uint8)
        path.write_bytes(
            b"P6\n# a comment\n%d %d\n255\n" % (width, height) + picture.numpy().tobytes()
        )
        chances, classes = example["Classifier"](network)(picture)
        printed = run(*command).split()
        np.testing.assert_allclose(np.float32(printed[::2]), chances, atol=2e-4)
        assert printed[1::2] == [f"LABEL_{k}" for k in classes]
    path.write_bytes(path.read_bytes()[:-1])
    assert "cannot read all" in run(*command, fails=True)


def test_training_gives_eagers_losses():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, 2, groups=8), nn.Dropout(0.2), nn.Flatten(), nn.Linear(32, 4)),
    )
    x, labels, found = torch.randn(6, 3, 10, 10), torch.randint(4, (6,)), []
    for backend in ("opsmith", None):
        own = copy.deepcopy(model)
        loss_of = lambda x, own=own: nn.functional.cross_entropy(own(x), labels)
        forward = torch.compile(loss_of, backend=backend) if backend else loss_of
        optimiser, losses = torch.optim.SGD(own.parameters(), 0.1), []
        torch.manual_seed(1)
        for _ in range(4):
            optimiser.zero_grad()
            (loss := forward(x)).backward()
            optimiser.step()
            losses.append(loss.detach())
        found.append((losses, own.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
