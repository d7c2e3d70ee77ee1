"""Trains a small network with a fused activation and a fused Adam step, beside eager PyTorch."""

import torch

import opsmith as ops


def swiglu(x, gate):
    return x * gate * torch.sigmoid(gate)


@ops.ufunc(mutates=("param", "m", "v"))
def adam(param, grad, m, v, *, lr, step):
    m = 0.9 * m + 0.1 * grad
    v = 0.999 * v + 0.001 * grad * grad
    return param - lr / (1 - 0.9**step) * m / (ops.sqrt(v / (1 - 0.999**step)) + 1e-8), m, v


def train(fused):
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    y = x[:, :1].sin() * x[:, 1:2]
    up, down = torch.nn.Linear(8, 64), torch.nn.Linear(32, 1)
    parameters = [*up.parameters(), *down.parameters()]
    activation = ops.ufunc(swiglu) if fused else swiglu
    optimiser = torch.optim.Adam(parameters, lr=0.01)
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]
    for step in range(1, 101):
        loss = (down(activation(*up(x).chunk(2, -1))) - y).square().mean()
        optimiser.zero_grad()
        loss.backward()
        if fused:
            with torch.no_grad():
                for p, (m, v) in zip(parameters, moments, strict=True):
                    adam(p, p.grad, m, v, lr=0.01, step=step)
        else:
            optimiser.step()
        yield loss.item()


if __name__ == "__main__":
    eager, fused = list(train(False)), list(train(True))
    for step in range(0, 100, 20):
        print(f"step {step:2}: eager {eager[step]:.6f}, opsmith {fused[step]:.6f}")
    torch.testing.assert_close(fused, eager, rtol=1e-3, atol=0)
    print("the losses match")
