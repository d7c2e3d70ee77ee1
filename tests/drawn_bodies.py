"""Small random bodies, as source text. In a template `$t` is a tensor, `$s` a scalar tensor, `$n` a
Python number, `$i` an integer, `$c` a condition and `$v` a variable."""

import random
import re
import textwrap

SHARED = {
    "t": """
        $v; $v; $v; $v; $v; $v; $v; $v; x; y; $t + $t; $t - $n; $n * $t; $t * $t; $t / 4; -$t
        abs($t); $t + $s; $t * ($t > $n); $t ** 2; $t // 2; $t % 3; $t.T.sum(1) * $t
        $t[1:].sum(0) + $t; $t[:$i].sum() * $t; $t - $t[:, :1]; $t * $t[-1]; $t[$i] + $t; $t.T.T
        $t.reshape(-1).reshape(x.shape); $t.cumsum(0); $t.clip(-1, 2); $t.sum(1)[:, None] + $t
        $t if $c else $t; helper($t, $n); sum(v * j for j, v in enumerate([$t, $t]))
        [$t, $t][flag]; {True: $t, False: $t}[bool($c)]; $t.flatten()[::2].sum() + $t
        $t @ $t.T @ $t; $t / 2**$i""",
    "s": "$t.sum(); $t.max(); $t.min(); $t[0, 0]; $t[-1, $i]; ($t > 0).sum(); $t[:, 0].prod()",
    "n": """
        2; -1; 0; 0.5; True; k; k; $i; $i; $n + $n; $n * $n; $n / 4; 2 ** -$i
        float(min($n, $n)); max($i, 1); abs($n); 1 / ($i + 1); int($n); float($n)
        float($n if $c else $n); round($n); math.floor($n); math.sqrt(abs($n) ** 2)
        divmod($n, 2)[1]; 6 // $n; $s.item(); ($c) + 1""",
    "i": "0; 1; 2; len(x); x.shape[1]; $v.shape[0] // 2; len($v) - 1; x.ndim; min($i, 1); $i % 2",
    "c": """
        flag; flag is True; not $c; $c and $c; $c or $c; $s > $n; $n < $n; 0 <= $n < 2; $i == $i
        len(x) > 1; x.shape[0] == x.shape[1]; x.shape == y.shape; isinstance(k, int); $n
        type(k) is float; x.dtype == y.dtype; ($t > 0).any(); ($t > -2).all(); $i in (1, 3)""",
}
OWN = {
    "numpy": {
        "t": """
            np.where($t > $t, $t, $n); np.maximum($t, $n); np.tanh($t); np.flip($t, 0); $t[::-1]
            np.concatenate([$t[1:], $t[:1]]); np.stack([$t, $t]).sum(0); $t.astype(np.float32)
            $t - $t.mean(axis=0); $t * np.arange(x.shape[1]); np.squeeze($t).sum(0) + $t
            $t.copy(); np.ones_like($t) * $n; $t.astype(y.dtype); np.sign($t)
            $t.max(axis=0) - $t; np.float32($n) * $t; np.round($t)
            np.take($t, [0, -1], axis=1).sum() + $t""",
        "s": "np.sum($t); $t.mean(); np.float64($n); $t.argmax(); $t.var()",
        "i": "x.size; np.ndim(k)",
        "c": """
            isinstance($t, np.ndarray); np.isscalar($s); x.dtype == np.float32
            x.dtype.kind == 'f'""",
    },
    "torch": {
        "t": """
            torch.where($t > $t, $t, $n); torch.maximum($t, $t); torch.tanh($t); $t.flip(0)
            F.relu($t); torch.cat([$t[1:], $t[:1]]); torch.stack([$t, $t]).sum(0); $t.float()
            $t.detach(); $t.data; $t - $t.mean(dim=0); $t.squeeze().sum(0) + $t; $t.clone()
            torch.ones_like($t) * $n; $t.to(y.dtype); $t.sign(); $t.max(0).values - $t
            $t.amax(1, keepdim=True) + $t; $t.clamp(min=$n); F.hardswish($t); F.leaky_relu($t)
            frozen($t); Through.apply($t); $t.transpose(0, 1).contiguous().t(); $t.softmax(-1)
            $t.masked_fill($t > 0, $n); $t.cumprod(1)""",
        "s": "torch.sum($t); $t.mean(); $t.argmax(); $t.var()",
        "i": "x.size(0); x.numel(); x.dim()",
        "c": """
            isinstance($t, torch.Tensor); torch.is_tensor(k); x.dtype == torch.float32
            x.requires_grad; x.is_floating_point(); torch.is_grad_enabled()
            $t.dtype is torch.get_default_dtype()""",
    },
}
STATEMENTS = [
    *["$v = $t"] * 4,
    "$v = $t * 1\n$v += $n",
    "a, b = $t, a",
    "if $c:\n    $v = $t",
    "if $c:\n    $v = $t\nelif $c:\n    $v = $t\nelse:\n    $v = $t",
    "if $c:\n    return $t",
    "if $c:\n    raise ValueError('mine')",
    "for j in range($i):\n    $v = $t + j",
    "for row in $v[:2]:\n    if $c:\n        continue\n    $v = $t + row",
    "j = 0\nwhile j < 2 and $c:\n    $v, j = $t, j + 1",
    "try:\n    $v = $t[$i] * $t\nexcept IndexError:\n    $v = $t",
    "try:\n    $v = $t * (1 / $n)\nexcept ZeroDivisionError:\n    pass",
    "terms = [$t]\nif $c:\n    terms.append($t)\n$v = sum(terms)",
    "$v = (lambda z, w=$n: z * w + b)($t)",
]
TORCH_STATEMENTS = ["with torch.no_grad():\n    $v = $t + 1"] * 2
PREAMBLE = {
    "numpy": """
        import math
        import numpy as np

        def helper(x, k):
            return x * 2 if k > 0 else x - 1
        """,
    "torch": """
        import math
        import torch
        import torch.nn.functional as F

        def helper(x, k):
            return x * 2 if k > 0 else x - 1

        @torch.no_grad()
        def frozen(x):
            return x * x

        class Through(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x // 1

            @staticmethod
            def backward(ctx, grad):
                return grad * 3
        """,
}
_LEAVES = {"t": ["a", "b"], "s": ["a.sum()"], "n": ["k", "2"], "i": ["1", "len(x)"], "c": ["flag"]}


def draw(seed, framework):
    """A module with a function `body(x, y, *, k, flag)` of two matrices."""
    rng = random.Random(seed)

    def filled(template, depth):
        def part(match):
            if (kind := match[1]) == "v":
                return rng.choice("ab")
            text = f"{SHARED[kind]}; {OWN[framework].get(kind, '')}"
            choices = [x.strip() for x in re.split("[;\n]", text) if x.strip()]
            found = filled(rng.choice(choices if depth else _LEAVES[kind]), depth - 1)
            return found if found.isidentifier() else f"({found})"

        return re.sub(r"\$(\w)", part, template)

    statements = STATEMENTS + TORCH_STATEMENTS * (framework == "torch")
    lines = ["a, b = x * 1, y * 1", *rng.choices(statements, k=rng.randint(1, 3)), "return $t + a"]
    body = textwrap.indent("\n".join(filled(line, rng.randint(1, 2)) for line in lines), "    ")
    return f"{textwrap.dedent(PREAMBLE[framework])}\n\ndef body(x, y, *, k, flag):\n{body}\n"
