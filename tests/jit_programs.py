"""The programs that test_jit.py runs with the decorator and without it."""

# Each takes a vector, a square matrix and an int. `; ` parts the lines.
PROGRAMS = {
    "shifts in place": "x[1:] += x[:-1]; x[:-1] = x[1:] * 2; x[::-1] = x; a[...] = a.T",
    "views": "r = a[-1:]; c = a[:, :1]; r += 1; c *= 2; a.reshape(-1)[::3] = 7; return r, c.sum()",
    "read before the write": "y = x * 2; z = x[:1] + 1; x[:] = 0; return y, z",
    "masks": """
        x[x > 0] = 0
        m = a < 0
        a[m] = -a[m] * 2
        return a[a > 1], np.nonzero(x), x[x < 0].size
    """,
    "index arrays": "i = np.argsort(x); np.add.at(x, i // 2, 1); x[i[:2]] = 5; return a[i, i]",
    "compaction": """
        i, j = np.mgrid[0 : len(a), 0 : len(a)]
        z = a + 1j
        i.shape = j.shape = z.shape = a.size
        for k in range(n):
            np.multiply(z, z**2 / 4, z)
            gone = abs(z) > 1
            a[i[gone], j[gone]] = k
            z, i, j = z[~gone], i[~gone], j[~gone]
        return z
    """,
    "a row over its matrix": "for k in range(len(a)):;  a[:] = np.maximum(a, a[:, k, None] - a[k])",
    "out": "np.multiply(x, 2, out=x); np.matmul(a, a, out=a); x.sort(); x[:1].fill(n)",
    "time steps": "for _ in range(n):;  x[1:-1] = (x[2:] + x[:-2]) / 2",
    "swapped buffers": """
        y = x.copy()
        for t in range(n):
            y[1:] = x[:-1] + t
            x, y = y, x
        return x
    """,
    "rebinding": "for t in range(n):;  x = a @ x / 3 + 1; return x",
    "growing": "y = x[:0]; for t in range(n):;  y = np.concatenate([y, x[:t]]); return y",
    "triangular": """
        for i in range(len(x)):
            x[i] -= a[i, :i] @ x[:i]
            a[i:, i] *= np.tanh(x[i]) / 4
    """,
    "backwards": "for i in range(len(x) - 1, -1, -1):;  x[i] += a[i, i + 1 :].sum() + x[i - 1]",
    "scalar nest": """
        for i in range(a.shape[0]):
            for j in range(1, a.shape[1], 2):
                a[i, j] = max(a[i, j - 1], a[i - 1, j]) + math.sqrt(abs(x[j])) + i * j % 3
    """,
    "while and break": """
        k = total = 0
        while True:
            k += 1
            if k >= len(x) or k > 3 * n:
                break
            if x[k] < 0:
                continue
            total += x[k]
        return k, total + 0.0
    """,
    "early returns": """
        for i, item in enumerate(x):
            if item > 1 and i >= n:
                return i, item
        else:
            x[:] = 1
        return None if n else "none"
    """,
    "convergence": "while x.size and np.abs(x).max() > 0.01:;  x *= 0.5;  n += 1; return n",
    "branch on an array": "y = x if x.sum() > 0 else x * 2; y[:1] = n; return y",
    "rows": "for row, item in zip(a, reversed(x)):;  row -= row.mean() * item",
    "every index": "for i, j in np.ndindex(a.shape):;  a[i, j] += i - j",
    "sizes from data": "k = int((x > 0).sum()); z = np.zeros((k, n)); z += x[:k, None]; return z",
    "a stack": """
        stack, top = np.empty(len(x), np.int64), 0
        for i in range(len(x)):
            while top and x[stack[top - 1]] < x[i]:
                top -= 1
            stack[top] = i
            top += 1
        return stack[:top]
    """,
    "integers": """
        h = 7
        for i in range(n * 5):
            h = (h * 31 + (i << 2) ^ h >> 3) % 1009 - 500
        return h, h // 7
    """,
    "short lists": "p = [x, x * 2]; for k in range(2):;  p[k] += k;  p.append(p[k] + n); return p",
    "inner functions": """
        def g(v, k):
            v[k % len(v)] += 1
        for k in range(n * len(x)):
            g(x, k)
            g(a[0], -k)
    """,
    "outside calls": """
        for _ in range(n):
            x[:] = np.linalg.solve(a + 20 * np.eye(len(a)), x)
        return np.fft.rfft(np.append(x, 1)), np.unique(x > 0), np.linalg.det(a / 9)
    """,
    "small dtypes": """
        b, h = (x * 50).astype(np.int8), x.astype(np.float16)
        for i in range(1, len(x)):
            b[i] += b[i - 1] * 3
            h[i] = h[i] * h[i - 1] + 1
            b[:i] ^= b[i]
        return b, h, [(b[:1] > 0).any()]
    """,
    "complex": """
        z = x + 1j
        s = 0j
        for i in range(len(z)):
            s += z[i] * z[-i]
            z[:i] *= 1j
        return z, s
    """,
    "builtins": "return sum(x) + 0.0, sum(x[i] ** 2 for i in range(len(x))) + 0.0, min(n, len(x))",
    "min, max, any and all": """
        for i in range(len(x)):
            x[i] = max(a[i]) - min(v * n for v in a[:, i] if v != 9)
        return any(v > 1 for v in x), all(x > -9), sum(i * j for i in range(n) for j in range(i))
    """,
    "a number of two types": """
        pixels, least, most = (np.abs(x) * 99).astype(np.uint8), np.inf, -1
        for i, v in enumerate(pixels):
            least, most = min(least, v), max(most, v)
            if v > 100:
                v = 255
            x[i] = v + 200
        whole = 2**60 + len(x) if x.sum() > 900 else 0.5
        return least, most, whole, whole // 3
    """,
    "steps that vary": "for k in range(1, n + 2):;  x[k * k :: k] += k;  a[:, :: n + 1][1:] *= 2",
    "views by name": """
        b, (c, _), d = np.einsum("ij->ji", a), np.broadcast_arrays(x, a), np.diff(np.float64(x), 0)
        a.flat[::2] += 1
        x += 1
        return b * 1, c * 1, d * 1
    """,
    "Python's lists and text": """
        sums = [0] * (n + 1)
        for i in range(n):
            sums[i + 1] = sums[i] + x[:i].sum()
        for i in range(len(x)):
            x[i] = (1, 0, -1)[i % 3] + (i in (2, 5)) + pow(i, 30, 7) + math.isqrt(i)
        return sums, len(str(n * 50)), round(float(len(x)) + 0.675, 2), sum([v for v in x]) * 1.0
    """,
    "other ways to go over": """
        for (i, j), v in np.ndenumerate(a):
            x[i] += v * j
        for i, j in itertools.product(range(len(a)), range(n)):
            x[i] *= j - 0.5
    """,
    "calls that are picky": """
        if not len(x):
            return None
        w = np.linalg.eigvalsh(a + a.T)
        return np.linalg.solve(a, w), np.average(x, weights=np.arange(len(x)) + 1)
    """,
    "comprehension": """
        return np.array([a[i, :i].sum() for i in range(len(a))]), [n * k for k in (1, 2)]
    """,
    "sums on threads": """
        total, count = 0.0, 0
        for i in ops.prange(len(a)):
            own = a[i] * 2
            for j in range(i):
                if own[j] > 0:
                    total += own[j]
                    count += 1
            x[i] = own.max()
        return total, count
    """,
    "a recurrence is not spread": "for i in ops.prange(1, len(x)):;  x[i] += x[i - 1]",
}
