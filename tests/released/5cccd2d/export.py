"""The two programs that model.tar.xz was built from, with `--name tally --weights int8`."""

import torch


class Tally(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.weight = torch.nn.Parameter(gain * torch.arange(512.0).view(32, 16).cos())
        self.register_buffer("total", torch.ones(16))

    def forward(self, x):
        self.total += (x @ self.weight).sum(0)
        return self.total.clone()


class Peek(Tally):
    def forward(self, x):
        return x[:, :16] + self.total


def export(folder, gain=1):
    sizes = [{0: torch.export.Dim("rows", max=64)}]
    for name, kind in (("add", Tally), ("peek", Peek)):
        program = torch.export.export(kind(gain), (torch.ones(2, 32),), dynamic_shapes=sizes)
        torch.export.save(program, folder / f"{name}.pt2")
    return [folder / "add.pt2", folder / "peek.pt2"]
