"""Other libraries' tensors and programs. This fills the registries, and loads none of them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from opsmith.frontend import registry
from opsmith.frontend.capture import table


@registry.ADAPTERS.loads("torch")
def _torch_adapter() -> registry.Arrays:
    from opsmith.frameworks.torch.tensors import adapter

    return adapter


@registry.ADAPTERS.loads("paddle")
def _paddle_adapter() -> registry.Arrays:
    from opsmith.frameworks.paddle.tensors import adapter

    return adapter


@registry.ADAPTERS.loads("cupy")
def _cupy_adapter() -> registry.Arrays:
    from opsmith.frameworks.cupy.tensors import adapter

    return adapter


@registry.ADAPTERS.loads("jax")
def _jax_adapter() -> registry.Arrays:
    from opsmith.frameworks.jax.tensors import adapter

    return adapter


@registry.METHODS.loads("torch")
def _torch_methods() -> registry.Methods:
    from opsmith.frameworks.torch import methods

    return methods


@registry.REPLAYS.loads("torch")
def _torch_replay() -> Any:
    from opsmith.frameworks.torch.replay import TorchReplay

    return TorchReplay()


@registry.REPLAYS.loads("paddle")
def _paddle_replay() -> Any:
    from opsmith.frameworks.paddle.replay import PaddleReplay

    return PaddleReplay()


@registry.AUTOCASTS.loads("torch")
def _torch_cast() -> Callable[..., Any]:
    from opsmith.frameworks.torch.autocast import cast

    return cast


@registry.TRACERS.loads("torch")
def _torch_trace_body() -> Callable[..., Any]:
    from opsmith.frameworks.torch.tracing import trace_body

    return trace_body


@registry.SINGLE_CALLS.loads("torch")
def _torch_traced_call() -> Callable[..., Any]:
    from opsmith.frameworks.torch.single_calls import traced_call

    return traced_call


@registry.BORROWED.loads("torch")
def _torch_runners_named() -> Callable[..., Any]:
    from opsmith.frameworks.torch.borrowed import runners_named

    return runners_named


@registry.TRACERS.loads("paddle")
def _paddle_trace_body() -> Callable[..., Any]:
    from opsmith.frameworks.paddle.tracing import trace_body

    return trace_body


@registry.SNAPSHOTS.loads("torch")
def _torch_snapshots() -> registry.Snapshots:
    from opsmith.frameworks.torch import known

    return known


@registry.SNAPSHOTS.loads("paddle")
def _paddle_snapshots() -> registry.Snapshots:
    from opsmith.frameworks.paddle import known

    return known


@registry.SNAPSHOTS.loads("jax")
def _jax_snapshots() -> registry.Snapshots:
    return registry.PlainSnapshots("jax", lambda array: array)


@registry.SNAPSHOTS.loads("cupy")
def _cupy_snapshots() -> registry.Snapshots:
    return registry.PlainSnapshots("cupy", lambda array: array.copy())


@table.when_imported(*registry.TENSOR_FRAMEWORKS)
def _fill_table(module: ModuleType) -> None:
    registry.SNAPSHOTS[module.__name__]


@table.when_imported("numba")
def _numbas_own(module: ModuleType) -> None:
    if not hasattr(type(module), "is_opsmiths"):  # as `opsmith.numba.install` makes it
        from opsmith.numba import originals

        originals.fill_table(module)


@registry.WATCHERS.loads("torch")
def _torch_watching() -> Callable[..., Any]:
    from opsmith.frameworks.torch.watching import watching

    return watching


@registry.LAZY_CALLS.loads("dask")
def _dask_run() -> Callable[..., Any]:
    from opsmith.frameworks.dask import run

    return run
