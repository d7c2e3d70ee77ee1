"""How to call each operator of `ops.aten`, and each NumPy function that has a rule.

A row is the text of an f-string, which `operator_cases.py` fills in. There, `x(shape)` makes an
array, `unit` one between 0 and 1, `mask` one of bools, and `index(bound, shape)` one of indices.
The shapes are an image `I` (n, c, h, w), a smaller batch `F` of it, tokens `T` (b, t, d), a matrix
`M` (m, d), a vector `V`, and `A`, which is `I`, `T` or `M` and has the axis `dim`. Elementwise
operators need no row.

A key is the operators that share the row, and then the dtypes: `f` for float32 and bfloat16, `s`
for float32 alone, and `i` for integers. With `g`, the gradient is timed too.
"""

POOL = "{pick('[2, 2], [2, 2], [0, 0]', '[3, 3], [2, 2], [1, 1]', '[3, 3], [1, 1], [1, 1]')}"
VOLUME = "{x((max(n // 8, 1), c, 8, h, w))}"
SIZE = "{[round(h * pick(2, 2, 0.5, 1.5))] * 2}"
FILTERS = "{x((outs, c // groups, taps, taps), plain=True)}"
STEPS = "{[stride] * 2}, {[taps // 2] * 2}, [1, 1]"
CHANNELS = "{x((c,))}, {x((c,))}"
STATISTICS = "{x((c,), fixed=True)}, {unit((c,), fixed=True)}"
ROWS = "{index(m, (m // 2,))}, {x((m // 2, d))}"
ALONG = "{x(A)}, {dim}, {index(A[dim], A)}"

ATEN = {
    # Reductions and scans
    "sum.dim_IntList: fig": "{x(A)}, {dims}",
    "mean.dim var.correction std.correction var_mean.correction logsumexp: fg": "{x(A)}, {dims}",
    "amax amin: fig": "{x(A)}, {dims}",
    "max.dim min.dim cumsum: fig": "{x(A)}, {dim}",
    "argmax argmin: fi": "{x(A)}, {dim}",
    "prod.dim_int cumprod: s": "{near_one(A)}, {dim}",
    "any.dim all.dim: s": "{mask(A)}, {dim}",
    "softmax.int log_softmax.int: fg": "{x(A)}, {dim}",
    "_softmax _log_softmax: fg": "{x(A)}, {dim}, False",
    # Norms
    "layer_norm native_layer_norm: fg": "{x(T)}, [{d}], {x((d,))}, {x((d,))}, 1e-5",
    "rms_norm: fg": "{x(T)}, [{d}], {x((d,))}, 1e-6",
    "native_layer_norm_backward: s": "{x(T)}, {x(T)}, [{d}], {x((b, t, 1))}, {unit((b, t, 1))}, "
    "{x((d,))}, {x((d,))}, [True] * 3",
    "batch_norm: fg": f"{{x(I)}}, {CHANNELS}, {STATISTICS}, False, 0.1, 1e-5, False",
    "_native_batch_norm_legit.no_stats: fg": f"{{x(I)}}, {CHANNELS}, True, 0.1, 1e-5",
    "_native_batch_norm_legit_functional: s": f"{{x(I)}}, {CHANNELS}, {STATISTICS}, True, 0.1, 0.1",
    "_native_batch_norm_legit_no_training: f": f"{{x(I)}}, {CHANNELS}, {STATISTICS}, 0.1, 1e-5",
    "native_group_norm: fg": f"{{x(I)}}, {CHANNELS}, {{n}}, {{c}}, {{h * w}}, {{gcd(c, 32)}}, 1e-5",
    "native_group_norm_backward: s": "{x(I)}, {x(I)}, {x((n, gcd(c, 32)), plain=True)}, "
    "{unit((n, gcd(c, 32)), plain=True)}, {x((c,))}, {n}, {c}, {h * w}, {gcd(c, 32)}, [True] * 3",
    "group_norm: fg": f"{{x(I)}}, {{gcd(c, 32)}}, {CHANNELS}",
    # Products
    "mm: sg": "{x((rows, d))}, {x((d, cols))}",
    "addmm: sg": "{x((cols,))}, {x((rows, d))}, {x((d, cols))}",
    "linear: sg": "{x((rows, d))}, {x((cols, d), plain=True)}, {x((cols,))}",
    "bmm matmul: sg": "{x((12 * b, t, 64))}, {x((12 * b, 64, t))}",
    "scaled_dot_product_attention: sg": "{x((b, 12, t, 64), plain=True)}, " * 3
    + "None, 0.0, {pick(True, False)}",
    "_cdist_forward: s": "{x((rows, 64))}, {x((cols, 64))}, {pick(1.0, 2.0)}, 2",
    "_pdist_forward: s": "{x((cols, 64), plain=True)}, 2.0",
    "convolution: sg": f"{{x(F)}}, {FILTERS}, {{x((outs,))}}, {STEPS}, False, [0, 0], {{groups}}",
    "_convolution: s": "{x(F)}, {x((c, outs // groups, 4, 4), plain=True)}, None, [2, 2], "
    "[1, 1], [1, 1], True, [0, 0], {groups}, False, False, False, False",
    "convolution_backward: s": "{x((F[0], outs, *[(h - 1) // stride + 1] * 2))}, {x(F)}, "
    f"{FILTERS}, [{{outs}}], {STEPS}, False, [0, 0], {{groups}}, [True] * 3",
    "conv1d: sg": "{x((F[0], c, h * w))}, {x((outs, c // groups, taps), plain=True)}, None, "
    "[{stride}], [{taps // 2}], [1], {groups}",
    "conv2d: sg": f"{{x(F)}}, {FILTERS}, None, {STEPS}, {{groups}}",
    "conv3d: sg": "{x((1, c, 2 * F[0], h // 2, w // 2))}, "
    "{x((outs, c // groups, 3, 3, 3), plain=True)}, None, [1] * 3, [1] * 3, [1] * 3, {groups}",
    "conv_transpose1d: sg": "{x((F[0], c, h * w))}, {x((c, outs, 4), plain=True)}, None, [2], [1]",
    "conv_transpose2d.input: sg": "{x(F)}, {x((c, outs, 4, 4), plain=True)}, None, [2, 2], [1, 1]",
    "conv_transpose3d.input: sg": "{x((1, c, 2 * F[0], h // 2, w // 2))}, "
    "{x((c, outs, 2, 2, 2), plain=True)}, None, [2] * 3",
    # Pools and resizes
    "avg_pool1d max_pool1d max_pool1d_with_indices: fg": "{x((n, c, h * w))}, "
    "{pick('[2], [2]', '[3], [1], [1]', '[4], [4]')}",
    "avg_pool2d max_pool2d max_pool2d_with_indices: fg": f"{{x(I)}}, {POOL}",
    "avg_pool3d max_pool3d max_pool3d_with_indices: sg": f"{VOLUME}, [2] * 3, [2] * 3",
    "avg_pool2d_backward: f": "{x((n, c, h // 2, w // 2))}, {x(I)}, "
    "{pick('[2, 2], [2, 2], [0, 0]', '[3, 3], [2, 2], [1, 1]')}, False, True, None",
    "max_pool2d_with_indices_backward: f": "{x((n, c, h // 2, w // 2))}, {(v := x(I))}, "
    "*(o := {pick('([2, 2], [2, 2], [0, 0], [1, 1])', '([3, 3], [2, 2], [1, 1], [1, 1])')}), "
    "False, aten.max_pool2d_with_indices({v}, *o)[1]",
    "adaptive_avg_pool1d: fg": "{x((n, c, h * w))}, [{pick(1, 16, 100)}]",
    "_adaptive_avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d: fg": "{x(I)}, "
    "{[pick(1, 3, 6, 7)] * 2}",
    "_adaptive_avg_pool3d adaptive_avg_pool3d adaptive_max_pool3d: sg": f"{VOLUME}, "
    "{[pick(1, 3, 4)] * 3}",
    "_adaptive_avg_pool2d_backward: f": "{x((n, c, *[pick(1, 3, 6, 7)] * 2))}, {x(I)}",
    "col2im: sg": "{x((n, 9 * max(c // 8, 1), h * w))}, [{h}, {w}], [3, 3], [1, 1], [1, 1], [1, 1]",
    "upsample_nearest2d.vec: fg": f"{{x(I)}}, {SIZE}, None",
    "upsample_bilinear2d.vec upsample_bicubic2d.vec: fg": f"{{x(I)}}, {SIZE}, "
    "{pick(True, False)}, None",
    "upsample_nearest1d.vec: fg": "{x((n, c, h * w))}, [{2 * h * w}], None",
    "upsample_linear1d.vec: fg": "{x((n, c, h * w))}, [{2 * h * w}], False, None",
    "upsample_nearest3d.vec: sg": f"{VOLUME}, [8, {{2 * h}}, {{2 * w}}], None",
    "upsample_trilinear3d.vec: sg": f"{VOLUME}, [8, {{2 * h}}, {{2 * w}}], False, None",
    "_upsample_bilinear2d_aa: sg": "{x(I)}, {[round(h * pick(0.3, 0.5, 0.8))] * 2}, False",
    "grid_sampler_2d: sg": "{x(I)}, {unit((n, h, w, 2), plain=True)}, 0, {pick(0, 1)}, False",
    # Joining, padding and reordering
    "cat: fig": "[{x(A)}, {x(A)}], {dim}",
    "stack: fig": "[{x(A)}, {x(A)}], {pick(0, 1, -1)}",
    "flip: fig": "{x(A)}, [{dim}]",
    "roll: fig": "{x(A)}, [3], [{dim}]",
    "repeat: fig": "{x(A)}, {[2 if k == dim else 1 for k in range(len(A))]}",
    "masked_fill.Scalar: fig": "{x(A)}, {mask(A)}, 2",
    "tril triu: fig": "{x(T)}, 0",
    "glu: fg": "{x(T)}, -1",
    "slice_scatter: fig": "{x(T)}, {x((b, t // 2, d))}, 1, 0, {t // 2}",
    "select_scatter: fig": "{x(T)}, {x((b, d))}, 1, 3",
    "constant_pad_nd: fig": "{x(I)}, {[pick(1, 3)] * 4}",
    "reflection_pad1d replication_pad1d: fig": "{x((n, c, h * w))}, {[pick(1, 7)] * 2}",
    "reflection_pad2d replication_pad2d: fig": "{x(I)}, {[pick(1, 3)] * 4}",
    "reflection_pad3d replication_pad3d: fig": f"{VOLUME}, [1] * 6",
    "pixel_shuffle: fig": "{x((n, -(-c // 4) * 4, h, w))}, 2",
    "pixel_unshuffle: fig": "{x(I)}, 2",
    # Gathers, scatters and sorts
    "index.Tensor: fig": "{x(M)}, "
    "{pick('[%s]', '[None, %s]', '[%s] * 2') % index(min(M), (min(M),))}",
    "index_put: fig": "{x(M)}, [{distinct(m, m // 2)}], {x((m // 2, d))}, {pick(True, False)}",
    "index_select: fig": "{x(A)}, {dim}, {index(A[dim], (A[dim],))}",
    "index_add: sig": f"{{x(M)}}, 0, {ROWS}",
    "index_copy: fig": "{x(M)}, 0, {distinct(m, m // 2)}, {x((m // 2, d))}",
    "index_fill.int_Scalar: fig": "{x(A)}, {dim}, {index(A[dim], (A[dim] // 4 + 1,))}, 0",
    "gather: fig": ALONG,
    "scatter.value: fig": "{x(M)}, 1, {index(d, (m, 8))}, 1",
    "scatter_add: sig": f"{ALONG}, {{x(A)}}",
    "scatter_reduce.two: si": f"{ALONG}, {{x(A)}}, {{pick('amax', 'sum')!r}}",
    "masked_scatter: fi": "{x(T)}, {mask(T)}, {x(T)}",
    "masked_select: fi": "{x(T)}, {mask(T)}",
    "nonzero: s": "{mask(A)}",
    "repeat_interleave.Tensor: i": "{index(5, (m * 16,))}",
    "sort: fig": "{x(T)}, {pick(1, 2, 2)}, {pick(True, False)}",
    "topk: fig": "{x(pick(T, (max(m // 32, 1), 32000)))}, {pick(1, 5, 8, 50)}",
    "embedding: fg": "{x((8192, d), plain=True)}, {index(8192, (b, t))}",
    "embedding_dense_backward: s": "{x(T)}, {index(8192, (b, t))}, 8192, -1, False",
    "_embedding_bag: sg": "{x((8192, 128), plain=True)}, {index(8192, (8 * m,))}, "
    "aten.arange.start_step(0, {8 * m}, 16), False, {pick(0, 1)}",
    # Factories and copies. An empty array is timed with the step that fills it.
    "arange: s": "{V[0]}",
    "empty.memory_format ones zeros: s": "{[*A]}",
    "empty_strided: s": "[{m}, {d}], [{d}, 1]",
    "full: s": "{[*A]}, 2.0",
    "scalar_tensor: s": "2.0",
    "empty_like ones_like zeros_like zero clone: fi": "{x(A)}",
    "full_like fill.Scalar: fi": "{x(A)}, 2",
    "new_empty new_ones new_zeros: fi": "{x((1,))}, {[*A]}",
    "new_full: fi": "{x((1,))}, {[*A]}, 2",
    "copy: fi": "{x(A)}, {x(A, plain=True)}",
    "_to_copy: fig": "{x(A)}, dtype=torch.{pick('float16', 'bfloat16', 'float64')}",
    "_local_scalar_dense: fi": "{x((1,))}",
    "rand randn: s": "{[*A]}, **seed",
    "randperm: s": "{V[0] // 8}, **seed",
    "native_dropout: f": "{x(A)}, 0.1, True, **seed",
    "dropout: f": "{x(A)}, 0.1, False",
}

# A view costs nothing, so it is timed with a step that reads it. Its `_copy` has the same row.
VIEWS = {
    "alias detach lift_fresh contiguous": "{x(A)}",
    "t": "{x(M)}",
    "as_strided": "{x(M, plain=True)}, [{m - 1}, {d}], [{d}, 1], 3",
    "broadcast_to expand": "{x((1, t, d))}, {[*T]}",
    "chunk": "{x(T)}, 3, -1",
    "split.Tensor": "{x(T)}, {d // 2}, -1",
    "split_with_sizes": "{x(T)}, [{d - 64}, 64], -1",
    "diagonal": "{x((b * 64, 64, 64))}, 0, 1, 2",
    "flatten.using_ints": "{x(I)}, 1",
    "narrow": "{x(T)}, 2, 64, {d // 2}",
    "permute": "{x(I)}, {pick([0, 2, 3, 1], [0, 1, 3, 2], [1, 0, 2, 3])}",
    "reshape": "{x(T)}, [{m}, {d}]",
    "view _unsafe_view": "{x(T, plain=True)}, [{m}, {d}]",
    "select.int": "{x((*M, 2))}, 2, 1",
    "slice.Tensor": "{x(A)}, {dim}, 0, None, 2",
    "squeeze.dim": "{x((1, *M))}, 0",
    "unsqueeze": "{x(A)}, 0",
    "transpose.int": "{x((b, t, d // 64, 64))}, {pick('1, 2', '1, 3')}",
    "unbind.int": "{x((b, t, 2, d // 2))}, 2",
    "unflatten.int": "{x(T)}, 2, [{d // 64}, 64]",
    "unfold": "{x(M)}, 1, 64, 32",
    "view_as_real": "{x(M, dtype='complex64')}",
}

# After `|` come PyTorch's function and its arguments, if they differ; `-` says that it has none.
# The arrays are `a`, `b` and `c`, in the order that they are made.
NUMPY = {
    "sum mean amax amin argmax argmin cumsum: si": "{x(A)}, {dim}",
    "max min: si": "{x(A)}",
    "var std: s": "{x(A)}, {dim} | {name}(a, {dim}, correction=0)",
    "prod cumprod: s": "{near_one(A)}, {dim}",
    "all any count_nonzero: s": "{mask(A)}, {dim}",
    "nansum nanmean: s": "{x(A)}, {dim}",
    "nanmax nanmin nanargmax nanargmin nanstd nanvar nancumsum ptp: s": "{x(A)}, {dim} | -",
    "nanprod nancumprod: s": "{near_one(A)}, {dim} | -",
    "cumulative_sum: si": "{x(A)}, axis={dim} | cumsum(a, {dim})",
    "cumulative_prod: s": "{near_one(A)}, axis={dim} | cumprod(a, {dim})",
    "diff: si": "{x(A)}, 1, {dim}",
    "norm: s": "{x(A)}, None, {dim} | linalg.vector_norm(a, dim={dim})",
    "cov corrcoef: s": "{x((cols // 4, d))}",
    "trace: si": "{x((d, d))}",
    "dot matmul: s": "{x((rows, d))}, {x((d, cols))} | matmul(a, b)",
    "inner: s": "{x((rows, d))}, {x((cols, d))}",
    "tensordot: s": "{x((rows, d))}, {x((d, cols))}, 1",
    "einsum: s": "'bqd,bkd->bqk', {x((12 * b, t, 64))}, {x((12 * b, t, 64))}",
    "vdot: s": "{x(V)}, {x(V)}",
    "vecdot: s": "{x(M)}, {x(M)} | linalg.vecdot(a, b)",
    "outer: si": "{x((m,))}, {x((d,))}",
    "cross: s": "{x((V[0] // 3, 3))}, {x((V[0] // 3, 3))} | linalg.cross(a, b)",
    "equal: si": "{x(A)}, {x(A)} | eq(a, b)",
    "conj positive: si": "{x(A)} | clone(a)",
    "angle sinc: s": "{x(A)}",
    "round around fix: s": "{x(A)} | -",
    "real imag: s": "{x(M, dtype='complex64')}",
    "clip: si": "{x(A)}, 0, 1",
    "where: si": "{mask(A)}, {x(A)}, {x(A)}",
    "astype: si": "{x(A)}, np.float64 | Tensor.double(a)",
    "array copy: si": "{x(A)} | clone(a)",
    "asarray asanyarray: si": "{x(A)} | asarray(a)",
    "ascontiguousarray: si": "{x(A)} | Tensor.contiguous(a)",
    "concat concatenate: si": "[{x(A)}, {x(A)}], {dim}",
    "append: si": "{x(A)}, {x(A)}, {dim} | cat([a, b], {dim})",
    "stack: si": "[{x(A)}, {x(A)}], {pick(0, 1, -1)}",
    "hstack vstack dstack column_stack: si": "[{x(M)}, {x(M)}]",
    "pad: si": "{x(M)}, 2, {pick('constant', 'edge', 'reflect', 'wrap')!r} | -",
    "repeat: si": "{x(A)}, 2, {dim} | repeat_interleave(a, 2, {dim})",
    "tile: si": "{x(M)}, {pick((2, 1), (1, 2))}",
    "roll: si": "{x(A)}, 3, {dim}",
    "tril triu fliplr flipud rot90 ravel: si": "{x(M)}",
    "diag: si": "{x((d,))}",
    "diagonal: si": "{x((b * 64, 64, 64))}, 0, 1, 2",
    "flip: si": "{x(A)}, ({dim},)",
    "atleast_1d atleast_2d atleast_3d: si": "{x(M)}",
    "broadcast_to: si": "{x((1, t, d))}, {T}",
    "broadcast_arrays: si": "{x((m, 1))}, {x((1, d))} | broadcast_tensors(a, b)",
    "expand_dims: si": "{x(A)}, 0 | unsqueeze(a, 0)",
    "squeeze: si": "{x((1, *M))}, 0",
    "reshape: si": "{x(T)}, {M}",
    "transpose permute_dims: si": "{x(I)}, (0, 2, 3, 1) | permute(a, (0, 2, 3, 1))",
    "moveaxis swapaxes: si": "{x(I)}, 1, 3",
    "matrix_transpose: si": "{x(T)} | transpose(a, 1, 2)",
    "split: si": "{x(T)}, 2, 2 | chunk(a, 2, 2)",
    "unstack: si": "{x((2, *M))} | unbind(a)",
    "sliding_window_view: si": "{x((m // 4, d))}, 4, 1 | Tensor.unfold(a, 1, 4, 1)",
    "meshgrid: si": "{x((m,))}, {x((d,))}, indexing='ij'",
    "take: si": "{x(A)}, {index(A[dim], (A[dim],))}, {dim} | index_select(a, {dim}, b)",
    "take_along_axis: si": "{x(A)}, {index(A[dim], A)}, {dim} | gather(a, {dim}, b)",
    "sort: si": "{x(T)}, {(k := pick(1, 2, 2))} | sort(a, {k})[0]",
    "argsort: si": "{x(T)}, {(k := pick(1, 2, 2))}, stable=True | argsort(a, stable=True, dim={k})",
    "partition argpartition: si": "{x(T)}, {d // 3} | -",
    "median: si": "{x(A)}, {pick(None, dim)} | -",
    "interp: s": "{x((V[0] // 8,), values='near one')}, {x((d,), values='sorted')}, {x((d,))}",
    "searchsorted: si": "{x((d,), values='sorted')}, {x((V[0] // 8,), values='near one')}",
    "bincount: i": "{index(d, V)}",
    "histogram: s": "{x(V)}, 64 | -",
    "nonzero: s": "{mask(M)} | nonzero(a, as_tuple=True)",
    "argwhere: s": "{mask(M)}",
    "flatnonzero: s": "{mask(M)} | -",
    "zeros_like ones_like empty_like: si": "{x(A)}",
    "full_like: si": "{x(A)}, 2",
    # These take their sizes from an array, as a body's do.
    "zeros ones empty: s": "{x(M)}.shape, np.float32 | {name}(a.shape)",
    "full: s": "{x(M)}.shape, 2, np.float32 | full(a.shape, 2.0)",
    "arange: s": "len({x(V)})",
    "linspace: s": "0, 1, len({x(V)}) | -",
    "eye identity tri: s": "len({x((d,))}) | -",
    "indices: s": "{x(M)}.shape | -",
    # These write to their first argument, which is then a copy.
    "copyto: si": "{x(A)}, {x(A)}, where={mask(A)} | -",
    "fill_diagonal: si": "{x(M)}, 0 | -",
    "put_along_axis: si": "{x(M)}, {index(d, (m, 8))}, 1, 1 | scatter(a, 1, b, 1)",
}

# NumPy's names with a rule that do no work on elements, or that only spell another.
UNTIMED = {"shape", "ndim", "size", "result_type", "ndarray", "mgrid"}
