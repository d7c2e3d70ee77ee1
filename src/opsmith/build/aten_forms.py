"""The forms of the built-in operators that are not pointwise. forms.py has the notation."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

from opsmith.build.forms import RANK, Axis, Floats, Form, Integers, Rule, Unused, form
from opsmith.ir.dtypes import BOOL, INT32, INT64

MOST_PIECES, MOST_INDICES = 8, 4  # in a list of tensors, and in one of indices
EACH, SAME = "each selected dtype", "the dtype of the tensors"

_SCALARS = Rule.TAKES_SCALARS
_ALL = Rule.ALL_IF_NONE | Rule.ALL_IF_EMPTY | _SCALARS
_SIZES, _OPEN_SIZES = Integers("#", least=0), Integers("#", least=-1)
_PIECES = range(1, MOST_PIECES + 1)

# What holds for an argument of this name, unless a form says otherwise.
USUAL = {
    **dict.fromkeys(("dim", "dims", "dimension", "dim0", "dim1", "dim2"), Axis()),
    **dict.fromkeys(("index", "indices", "offsets", "seed"), INT64),
    **dict.fromkeys(("size", "repeats"), _SIZES),
    **dict.fromkeys(
        """benchmark deterministic cudnn_enable cudnn_enabled allow_tf32 implicit non_blocking
        pin_memory sorted stable sparse sparse_grad compute_mode bias_sizes""".split(),
        Unused(False),
    ),
    "mask": BOOL,
    "normalized_shape": _SIZES,
}

Entries = Iterator[tuple[str, Form]]


def _masked(name: str, pattern: str, **arguments: Any) -> Entries:
    """A gradient that is not asked for is an empty vector."""
    inputs, results = pattern.split("->")
    for mask in itertools.product((True, False), repeat=3):
        own = (text if there else "n" for text, there in zip(results.split(","), mask, strict=True))
        yield name, form(f"{inputs}->{','.join(own)}", output_mask=mask, **arguments)


def _folds() -> Entries:
    yield "sum prod mean max min any all var std", form("* -> ")
    yield "var_mean", form("* -> ,")
    yield (
        """sum.dim_IntList prod.dim_int mean.dim amax amin any.dim all.dim var.dim std.dim
        var.correction std.correction logsumexp""",
        form("*@ -> *?", _ALL),
    )
    yield "any.dims all.dims", form("*@ -> *?", Rule.ALL_IF_NONE | _SCALARS)
    yield "max.dim min.dim var_mean.dim var_mean.correction", form("*@ -> *?, *?", _ALL)
    yield "argmax argmin", form("*@ -> *?", _SCALARS, dim=Axis(kinds=("INT",)))
    yield "argmax argmin", form("* -> ?", _ALL, dim=Axis(None, ("NONE",)))
    yield "cumsum cumprod softmax.int log_softmax.int flip", form("*@ -> *@", _SCALARS)
    yield "_softmax _log_softmax", form("*@ -> *@", _SCALARS, half_to_float=False)
    yield "sort sort.stable topk", form("*@ -> *@, *@", _SCALARS)


def _products() -> Entries:
    yield "addmm", form("~m~n, mk, kn -> mn")
    for pattern in ("&mk, &kn -> *mn", "*mk, k -> *m", "k, *kn -> *n", "k, k -> "):
        yield "matmul", form(pattern)
    yield "linear", form("*k, nk, ~*~n -> *n")
    yield (
        "scaled_dot_product_attention",
        form("&2hqe, &gke, &gkv, ~*~h~q~k -> *hqv", attn_mask=[None, ..., BOOL], enable_gqa=True),
    )
    yield (
        "scaled_dot_product_attention",
        form("&3qe, &ke, &kv, ~*~q~k -> *qv", attn_mask=[None, ..., BOOL], enable_gqa=False),
    )
    yield "_cdist_forward", form("&mk, &nk -> *mn")
    yield "_pdist_forward", form("mk -> n")


def _norms() -> Entries:
    yield "layer_norm", form("*#, #, # -> *#")
    yield "rms_norm", form("*#, # -> *#")
    yield "native_layer_norm", form("*#, #, # -> *#, *#, *#")
    yield from _masked("native_layer_norm_backward", "*#, *#, *#0, *#0, #, # -> *#, #, #")
    yield "batch_norm", form("nc*, c, c, c, c -> nc*")
    yield "_native_batch_norm_legit_no_training", form("nc*, c, c, c, c -> nc*, c, c")
    yield "_native_batch_norm_legit_functional", form("nc*, c, c, c, c -> nc*, c, c, c, c")
    yield "_native_batch_norm_legit.no_stats", form("nc*, c, c -> nc*, c, c")
    yield "group_norm", form("nc*, c, c -> nc*")
    yield "native_group_norm", form("nc*, c, c -> nc*, ng, ng")
    yield from _masked("native_group_norm_backward", "nc*, nc*, ng, ng, c -> nc*, c, c")


def _images() -> Entries:
    lists: dict[str, Any] = {
        **dict.fromkeys(("stride", "dilation"), Integers("~*")),
        **dict.fromkeys(("padding", "output_padding"), Integers("~*", fill=0)),
    }
    yield (
        "convolution _convolution _convolution.deprecated",
        form("nc*3, oi'*, b -> nc*", **lists),
    )
    yield from _masked("convolution_backward", "ng*3, nc'*, oi'* -> nc*, oi*, b", **lists)
    for n, (old, new) in enumerate((("w", "x"), ("hw", "yx"), ("dhw", "zyx")), 1):
        convolutions = f"conv{n}d conv_transpose{n}d{'.input' * (n > 1)}"
        yield convolutions, form(f"+1c{old}, oi{new}, b -> +c{old}")
        pool = form(f"*1c{old} -> *c{old}", stride=[..., ()])
        yield f"avg_pool{n}d max_pool{n}d", pool
        yield f"max_pool{n}d_with_indices", form(f"{pool.pattern}, *c{old}", stride=[..., ()])
        edges = f"reflection_pad{n}d replication_pad{n}d"
        yield f"adaptive_avg_pool{n}d {edges}", form(pool.pattern)
        if n > 1:
            yield f"_adaptive_avg_pool{n}d", form(pool.pattern)
            yield f"adaptive_max_pool{n}d", form(f"{pool.pattern}, *c{old}")
        modes = "nearest", *(("linear",), ("bilinear", "bicubic"), ("trilinear",))[n - 1]
        for sizes, factors in ((Integers(f"n{n}"), None), (None, Floats(n))):
            yield (
                " ".join(f"upsample_{mode}{n}d.vec" for mode in modes),
                form(f"nc{old} -> nc{old}", output_size=sizes, scale_factors=factors),
            )
    yield "avg_pool2d_backward", form("*1cyx, *chw -> *chw", stride=[..., ()])
    yield "max_pool2d_with_indices_backward", form("*1cyx, *chw, *cyx -> *chw", stride=[..., ()])
    yield "_adaptive_avg_pool2d_backward", form("*1cyx, *chw -> *chw")
    yield "col2im", form("*1kl -> *chw")
    yield "pixel_shuffle pixel_unshuffle", form("*chw -> *chw")
    yield "_upsample_bilinear2d_aa", form("nchw -> nchw")
    yield (
        "grid_sampler_2d",
        form("nchw, nyxp -> nchw", interpolation_mode=[0, 1, 2], padding_mode=[0, 1, 2]),
    )


def _views() -> Entries:
    same = "alias detach lift_fresh contiguous clone fill.Scalar zero dropout"
    yield f"{same} empty_like full_like ones_like zeros_like", form("* -> *")
    yield "_to_copy", form("* -> *", dtype=EACH)
    yield "_local_scalar_dense", form("* -> ")
    yield "copy", form("*, ~* -> *")
    yield "fill.Tensor", form("*,  -> *")
    yield "view_as_real", form("* -> *n")
    yield "view _unsafe_view expand broadcast_to", form("* -> #", size=_OPEN_SIZES)
    yield "reshape", form("* -> #", shape=_OPEN_SIZES)
    yield "repeat new_empty new_full new_ones new_zeros", form("* -> #")
    yield "as_strided", form("* -> #", stride=Integers("#"))
    yield "permute", form("@ => !")
    yield "transpose.int", form("@8 => !", Rule.SWAPS | _SCALARS)
    for pattern in ("mn -> nm", "n -> n", " -> "):
        yield "t", form(pattern)
    yield (
        "squeeze squeeze.dim squeeze.dims",
        form("*@0 => *", Rule.UNITS_ONLY | Rule.ALL_IF_NONE | _SCALARS),
    )
    yield "unsqueeze", form("* -> *@", Rule.ADDS_AXIS)
    yield (
        "flatten.using_ints",
        form("*@8 -> *^n", Rule.SPANS | _SCALARS, start_dim=Axis(-RANK), end_dim=Axis(-1)),
    )
    yield "unflatten.int", form("*@ -> *^#", sizes=Integers("#4", least=-1))
    yield "slice.Tensor narrow glu", form("*@ -> *@")
    yield "select.int", form("*@ -> *", index=...)
    yield "diagonal", form("*6@ -> *n")
    yield "unfold", form("*@ -> *@n", _SCALARS, size=Integers())
    for n in _PIECES:
        sizes = Integers(f"n{n}")
        yield "cat", form("*@ -> *@", tensors=(True,) * n)
        yield "stack", form("* -> *@", Rule.ADDS_AXIS, tensors=(True,) * n)
        yield "split.Tensor", form("*@ -> *@", example=n, split_size=Integers(example=1))
        yield "chunk", form("*@ -> *@", example=n)
        yield "unbind.int", form("*@ -> *", example=n)
        yield "split_with_sizes", form("*@ -> *@", split_sizes=sizes)
        yield "split.sizes", form("*@ -> *@", split_size=sizes)


def _arrangements() -> Entries:
    yield "tril triu", form("*mn -> *mn")
    yield "roll", form("* -> *", dims=(), shifts=Integers("n1"))
    for n in (1, 2, RANK):
        yield "roll", form(f"*@{n} -> *@", shifts=Integers("!", fill=0))
    yield "slice_scatter", form("*@, *@ -> *@")
    yield "select_scatter", form("*@, * -> *@", index=...)
    for n in range(RANK + 1):
        last = "abcdefgh"[:n]
        yield "constant_pad_nd", form(f"*{last} -> *{last}", pad=Integers(f"n{2 * n}"))


def _indexed() -> Entries:
    yield "index_select", form("*@, +1 -> *@", _SCALARS, index=[INT64, INT32])
    yield "index_add index_copy", form("*@, +1, *@ -> *@", _SCALARS)
    yield "index_fill.int_Scalar index_fill.int_Tensor", form("*@, +1,  -> *@", _SCALARS)
    yield "gather", form("*@, '*@ -> *@", _SCALARS)
    scatter = "*@, '*@, '*@ -> *@"
    yield "scatter.src scatter.value scatter_add", form(scatter, _SCALARS)
    yield "scatter.reduce scatter.value_reduce", form(scatter, _SCALARS, reduce=["add", "multiply"])
    yield (
        "scatter_reduce.two",
        form(scatter, _SCALARS, reduce=["sum", "prod", "mean", "amax", "amin"]),
    )
    for n in range(1, MOST_INDICES + 1):
        for there in filter(any, itertools.product((True, False), repeat=n)):
            # As in NumPy, indices that are not next to each other give the first dimensions.
            is_apart = "TFT" in "".join(str(x)[0] for x, _ in itertools.groupby(there))
            rules, source = Rule.SPLICES_FIRST * is_apart, f"+@{sum(there)}"
            yield "index.Tensor", form(f"{source}, &4 -> +^*", rules, indices=there)
            yield "index_put", form(f"{source}, &4, ~+~^* -> +@", rules, indices=there)
        mask = "abcd"[:n]
        yield "index.Tensor", form(f"{mask}+, {mask} -> n+", indices=(BOOL,))
        for values in ("~+", "n~+"):
            yield "index_put", form(f"{mask}+, {mask}, {values} -> {mask}+", indices=(BOOL,))
    yield "masked_scatter", form("&, &, + -> *")
    yield "masked_select", form("&, & -> n")
    yield "repeat_interleave.Tensor", form("n -> m", repeats=[INT64, INT32])
    for n in range(RANK + 1):
        yield "nonzero", form(f"{'abcdefgh'[:n]} -> mn")
    unused: dict[str, Any] = {"padding_idx": Unused(-1), "scale_grad_by_freq": Unused(False)}
    yield "embedding", form("nd, * -> *d", indices=[INT64, INT32], **unused)
    yield "embedding_dense_backward", form("*d, * -> nd")
    for modes, winners in (([0, 1], "o"), (2, "od")):
        pattern = f"nd, i, o, i -> od, i, o, {winners}"
        yield "_embedding_bag", form(pattern, mode=modes, scale_grad_by_freq=Unused(False))


def _factories() -> Entries:
    yield "empty.memory_format full ones zeros rand randn", form(" -> #", dtype=EACH)
    yield "empty_strided", form(" -> #", dtype=EACH, stride=Integers("#"))
    yield "arange arange.start arange.start_step randperm", form(" -> n", dtype=EACH)
    yield "scalar_tensor", form(" -> ", dtype=EACH)
    yield "native_dropout", form("* -> *, *")


def _borrowed() -> Entries:
    """Of the commonest operators that PyTorch traces for us."""
    for reduction, shape in ((0, "*"), ([1, 2], "")):
        losses = "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div"
        yield losses, form(f"&, & -> {shape}", reduction=reduction)
        yield "binary_cross_entropy", form(f"*, *, ~* -> {shape}", reduction=reduction)
        yield (
            "binary_cross_entropy_with_logits",
            form(f"*, *, ~*, ~* -> {shape}", reduction=reduction),
        )
        yield "mse_loss_backward", form(f"{shape}, *, * -> *", reduction=reduction)
        yield "binary_cross_entropy_backward", form(f"{shape}, *, *, ~* -> *", reduction=reduction)
        classes: dict[str, Any] = {"reduction": reduction, "target": INT64}
        each = shape and "n"
        yield "nll_loss nll_loss_nd", form(f"nc, n, c -> {each}", **classes)
        yield "nll_loss_forward", form(f"nc, n, c -> {each}, ", **classes)
        yield "nll_loss_backward", form(f"{each}, nc, n, c,  -> nc", **classes)
        yield "cross_entropy_loss", form(f"nc, n, c -> {each}", **classes)
    backward = "_softmax_backward_data _log_softmax_backward_data"
    yield backward, form("*@, *@ -> *@", _SCALARS, input_dtype=SAME)
    yield "aminmax", form("*@ -> *?, *?", _SCALARS, dim=Axis(kinds=("INT",)))
    yield "aminmax", form("* -> ?, ?", _ALL, dim=Axis(None, ("NONE",)))
    yield "std_mean.dim std_mean.correction", form("*@ -> *?, *?", _ALL)
    yield "nansum nanmean count_nonzero.dim_IntList linalg_vector_norm", form("*@ -> *?", _ALL)
    yield "cummax cummin", form("*@ -> *@, *@", _SCALARS)
    yield "argsort", form("*@ -> *@", _SCALARS)
    yield "one_hot", form("* -> *n", self=INT64)
    yield "dot vdot", form("k, k -> ")
    yield "mv", form("mk, k -> m")
    yield "outer", form("m, n -> mn")
    yield "addmv", form("~m, mk, k -> m")
    yield "baddbmm", form("~b~m~n, bmk, bkn -> bmn")
    yield "prelu", form("nc*, ~c -> nc*")
    for n in (1, 2):
        yield "_fft_r2c _fft_c2r _fft_c2c", form(f"*@{n} -> *@")


@cache
def forms_by_name() -> dict[str, list[Form]]:
    """By the name of the functional variant, without `_copy`. The first that fits is used."""
    found: dict[str, list[Form]] = {}
    families = _folds, _products, _norms, _images, _views, _arrangements, _indexed, _factories
    for family in (*families, _borrowed):
        for names, own in family():
            for name in names.split():
                found.setdefault(name, []).append(own)
    return found
