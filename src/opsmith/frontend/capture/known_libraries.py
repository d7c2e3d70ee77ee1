"""The rest of the table: NumPy, SciPy and other libraries."""

import sys
from datetime import date, datetime
from functools import partial
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath
from types import ModuleType
from typing import Any

import numpy as np

from opsmith.frontend.array import creation
from opsmith.frontend.capture import (
    draws,
    loop_calls,  # noqa: F401
    natives,
    numpy_rules,
    rules,
    sampling,  # noqa: F401
    structures,
)
from opsmith.frontend.capture.natives import pure, refused
from opsmith.frontend.capture.rules import rule
from opsmith.frontend.capture.table import (
    METHODS,
    Kind,
    classes,
    functions,
    members,
    unless_listed,
    when_imported,
)
from opsmith.frontend.tracing.value import Value, apply

# NumPy. Its functions are pure, but for these, which reach files, settings or raw memory.

_IMPURE = frozenset(
    """save savez savez_compressed savetxt load loadtxt genfromtxt fromfile fromregex frombuffer
    from_dlpack frompyfunc nested_iters seterr seterrcall geterr geterrcall setbufsize getbufsize
    set_printoptions get_printoptions printoptions info show_config show_runtime get_include test
    set_workers get_workers set_backend skip_backend register_backend set_global_backend errstate
    load_npz save_npz as_strided use_solver""".split()
)


def _public_functions(module: ModuleType) -> list[Any]:
    names = set(getattr(module, "__all__", [x for x in vars(module) if x[0] != "_"])) - _IMPURE
    found = (x for name, x in vars(module).items() if name in names)
    return [x for x in found if callable(x) and not isinstance(x, type | np.ufunc | ModuleType)]


def _numpy_module(module: ModuleType) -> None:
    """`isscalar` only asks for a class, so it is traced."""
    unless_listed(
        numpy_rules.function, *(x for x in _public_functions(module) if x is not np.isscalar)
    )


for _module in (np, np.linalg, np.lib.stride_tricks, np.emath):
    _numpy_module(_module)
functions(rule(numpy_rules.is_iterable), np.iterable)
functions(numpy_rules.creator, *creation.CREATORS)
functions(numpy_rules.of_types, np.iscomplexobj, np.isrealobj, np.common_type)
functions(numpy_rules.errstate, np.errstate)
functions(pure, np.broadcast, np.ndindex, np.ndenumerate)
classes(Kind.FIXED, np.broadcast)
functions(refused, np.memmap, *members(np, _IMPURE - {"errstate"}))
when_imported("numpy.fft", "numpy.strings", "numpy.polynomial.polynomial")(_numpy_module)
when_imported(
    *(f"numpy.polynomial.{x}" for x in "chebyshev legendre hermite hermite_e laguerre".split())
)(_numpy_module)


@when_imported("numpy.polynomial")
def _polynomials(module: ModuleType) -> None:
    classes(Kind.LIBRARY, module.Polynomial.__base__, subclasses=True)


@when_imported("numpy.ma")
def _masked(module: ModuleType) -> None:
    classes(Kind.LIBRARY, module.MaskedArray, subclasses=True)
    _numpy_module(module)


@when_imported("numpy.random")
def _numpy_random(module: ModuleType) -> None:
    classes(
        Kind.RANDOM,
        *members(module, "Generator RandomState SeedSequence MT19937 Philox PCG64 PCG64DXSM SFC64"),
    )
    functions(draws.new_generator, module.default_rng)
    for name, method in {"seed": "seed", "ranf": "random", "sample": "random"}.items():
        functions(partial(draws.of_shared, module.random.__self__, method), getattr(module, name))


@when_imported("ml_dtypes")
def _small_dtypes(module: ModuleType) -> None:
    functions(pure, module.finfo, module.iinfo)


# SciPy. Each module's public functions are pure, and so are the methods of these classes.

_SCIPY = {
    "linalg": "",
    "special": "",
    "fft": "",
    "fftpack": "",
    "ndimage": "",
    "integrate": "",
    "constants": "",
    "cluster.vq": "",
    "cluster.hierarchy": "",
    "spatial.distance": "",
    "sparse.csgraph": "",
    "optimize": "",
    "signal": "lti dlti ShortTimeFFT",
    "signal.windows": "",
    "sparse": "sparray spmatrix",
    "sparse.linalg": "SuperLU",
    "spatial": "cKDTree Delaunay ConvexHull Voronoi",
    "spatial.transform": "Rotation Slerp",
    "stats": "rv_continuous rv_discrete gaussian_kde",
    "stats.distributions": "rv_frozen",
    "interpolate": """PPoly BPoly BSpline NdBSpline interp1d UnivariateSpline BivariateSpline
        RegularGridInterpolator RBFInterpolator LinearNDInterpolator NearestNDInterpolator
        CloughTocher2DInterpolator BarycentricInterpolator KroghInterpolator""",
}


def _scipy_module(module: ModuleType) -> None:
    classes(
        Kind.LIBRARY,
        *members(module, _SCIPY[module.__name__.removeprefix("scipy.")]),
        subclasses=True,
    )
    unless_listed(
        numpy_rules.of_scipy, *(x for x in _public_functions(module) if hasattr(x, "__name__"))
    )
    if module.__name__ == "scipy.stats":
        normal = module.multivariate_normal
        classes(Kind.LIBRARY, *type(normal).__bases__, *type(normal()).__bases__, subclasses=True)


when_imported(*(f"scipy.{name}" for name in _SCIPY))(_scipy_module)

# Other libraries: their modules, each with what its classes are and how its functions are handled.

_OTHERS: dict[str, dict[Any, str]] = {
    "random": {Kind.RANDOM: "Random"},
    "fractions": {Kind.CONSTANT: "Fraction"},
    "decimal": {Kind.CONSTANT: "Decimal"},
    "re": {
        Kind.FIXED: "Pattern Match",
        pure: "compile match fullmatch search sub split findall escape",
    },
    "statistics": {
        pure: "mean fmean median variance stdev pvariance pstdev geometric_mean harmonic_mean"
    },
    "json": {pure: "dumps loads"},
    "inspect": {Kind.FIXED: "Signature Parameter", rules.unguarded: "signature"},
    "time": {draws.clock: "time time_ns perf_counter perf_counter_ns monotonic process_time"},
    "logging": {
        Kind.SINK: "Logger RootLogger",
        rules.reports: "debug info warning error critical log",
        pure: "getLogger",
    },
    "datetime": {Kind.CONSTANT: "timedelta date datetime timezone"},
    "posix": {pure: "fspath"},
    "posixpath": {
        pure: "join split splitext basename dirname normpath normcase isabs commonpath commonprefix"
    },
    "io": {Kind.SINK: "TextIOWrapper StringIO"},
    "xarray": {Kind.LIBRARY: "DataArray"},
    "cupy": {Kind.ARRAY: "ndarray"},
}
_REPORTING = "debug info warning error critical log write flush".split()


def _of_sink(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if method.__name__ in ("isEnabledFor", "getEffectiveLevel"):
        return rules.recalled(method, args, kwargs)
    return (rules.reports if method.__name__ in _REPORTING else refused)(method, args, kwargs)


METHODS[Kind.SINK] = _of_sink
METHODS |= {(cls, name): refused for cls in (date, datetime) for name in ("now", "today", "utcnow")}


@when_imported(*_OTHERS)
def _other_module(module: ModuleType) -> None:
    for how, names in _OTHERS[module.__name__].items():
        if isinstance(how, Kind):
            classes(how, *members(module, names))
        else:
            functions(how, *members(module, names))


def _of_path(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a pure path lacks goes to the file system."""
    return (pure if hasattr(PurePath, method.__name__) else refused)(method, args, kwargs)


classes(Kind.CONSTANT, PurePath, PurePosixPath, Path, PosixPath)
classes(Kind.FIXED, PureWindowsPath, type(PurePath().parents))  # the first's `==` ignores case
METHODS[PurePath] = _of_path

_PANDAS_CLASSES = {
    "pandas": "Series DataFrame Index Grouper NamedAgg",
    "pandas.api.extensions": "ExtensionArray ExtensionDtype",
    "pandas.api.typing": "DataFrameGroupBy SeriesGroupBy Resampler",
    "pandas.core.window.rolling": "BaseWindow",
    "pandas.core.indexing": "_LocIndexer _iLocIndexer _AtIndexer _iAtIndexer",
}
_PANDAS_FUNCTIONS = """array concat crosstab cut qcut factorize from_dummies get_dummies isna isnull
    notna notnull melt merge merge_asof merge_ordered pivot pivot_table unique wide_to_long
    interval_range timedelta_range to_numeric to_timedelta"""


def _of_dates(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """pandas reads the clock for these two words."""
    given = structures.leaves(natives.plain_arguments(args, kwargs))
    is_timed = any(isinstance(x, str) and x.lower() in ("now", "today") for x in given)
    return (refused if is_timed else pure)(function, args, kwargs)


@when_imported("pandas")
def _pandas(module: ModuleType) -> None:
    for home, names in _PANDAS_CLASSES.items():
        classes(Kind.LIBRARY, *members(sys.modules.get(home), names), subclasses=True)
    accessors = module.Series.str, module.Series.cat, *module.Series.dt.__bases__
    classes(Kind.LIBRARY, *accessors, subclasses=True)
    classes(Kind.FIXED, *members(module, "Timestamp Timedelta Interval"))
    classes(Kind.FIXED, type(module.NA), type(module.NaT))
    functions(pure, *members(module, _PANDAS_FUNCTIONS), *_public_functions(module.api.types))
    functions(_of_dates, *members(module, "Timestamp to_datetime date_range bdate_range"))


def _without_gradient(x: Any) -> Any:
    def stopped(leaf: Any) -> Any:
        return apply("stop_gradient", leaf) if isinstance(leaf, Value) else leaf

    return structures.with_leaves(natives.plain(x), stopped)


@when_imported("jax")
def _jax(module: ModuleType) -> None:
    classes(Kind.ARRAY, module.core.Tracer, module.Array, subclasses=True)
    functions(rule(_without_gradient), module.lax.stop_gradient)
    unless_listed(pure, *_public_functions(module.lax))


@when_imported("jax.numpy", "jax.nn", "jax.random", "jax.scipy.special", "cupy")
def _pure_module(module: ModuleType) -> None:
    unless_listed(pure, *_public_functions(module))


@when_imported("jax.tree", "jax.tree_util")
def _trees(module: ModuleType) -> None:
    names = [
        x + name for name in "leaves map flatten unflatten reduce".split() for x in ("", "tree_")
    ]
    functions(
        lambda own, *given: natives.run(own, *natives.plain_arguments(*given)),
        *members(module, names),
    )
