"""Writes a chain's table of stages, in C++. native/conv/byte_layers.h has their templates."""

from opsmith.backends.cpp import braced, storage_type
from opsmith.backends.cpu.byte_microkernels import MICROKERNELS
from opsmith.backends.cpu.loop import designated
from opsmith.passes.byte_panels import Gemm, Scales, pitch
from opsmith.passes.layers import Convolve, Layer, Pool, Rescale, Taps, Total
from opsmith.passes.lines import Chain, Stage


class _Writer:
    def __init__(self, chain: Chain, name: str) -> None:
        self.core, self.name = chain.core, name
        self.names: dict[tuple[str, ...], str] = {}  # equal layers share their code
        self.lines: list[str] = []

    def _defined(self, head: str, body: list[str]) -> str:
        if (key := (head, *body)) not in self.names:
            name = self.names[key] = f"{self.name}_{len(self.names)}"
            self.lines += [*braced(head.format(name), body), ";" * head.startswith("struct")]
        return self.names[key]

    def _microkernel(self, layer: Convolve, gemm: Gemm, rows: int) -> str:
        stride = layer.across.stride * layer.operands[0].image.channels
        panels = pitch(layer, self.core) // gemm.nr
        stride = stride if gemm.is_in_place else gemm.row_bytes(self.core)
        own = MICROKERNELS[self.core.extension](
            self.core, rows, gemm.nr, gemm.steps, panels, stride
        )
        head = "static __attribute__((naked)) void {}(const char*, const char*, i32*)"
        return self._defined(head, ["asm(", *(f'  "{x}\\n"' for x in own.code()), ");"])

    def _window(self, layer: Layer, lines: int, across: Taps, **more: int | str) -> str:
        """A struct of its sizes. Distances are in the operand's elements."""
        pixel = pitch(layer.operands[0], self.core)
        sizes = {
            "Width": layer.image.width,
            "Pitch": pitch(layer, self.core),
            "Lines": lines,
            "Taps": across.taps,
            "Stride": across.stride * pixel,
            "Dilation": across.dilation * pixel,
            "Padding": across.padding * pixel,
        }
        members = [f"static constexpr auto k{name} = {x};" for name, x in (sizes | more).items()]
        return self._defined("struct {}", members)

    def _convolve(self, layer: Convolve) -> str:
        if layer.is_depthwise:
            return f"depthwise_line<{self._window(layer, layer.down.taps, layer.across)}>"
        gemm, mr = Gemm.of(layer, self.core), min(self.core.mr, layer.image.width)
        window = self._window(
            layer,
            layer.down.taps,
            layer.across,
            MR=mr,
            Runs=gemm.runs,
            RunBytes=gemm.run_bytes,
            RowBytes=gemm.row_bytes(self.core),
            IsInPlace=int(gemm.is_in_place),
            Multiply=self._microkernel(layer, gemm, mr),
            MultiplyRest=self._microkernel(layer, gemm, layer.image.width % mr or mr),
        )
        return f"convolve_line<{window}>"

    def _pool(self, layer: Pool | Total) -> str:
        (x,), is_pool = layer.operands, isinstance(layer, Pool)
        if isinstance(layer, Pool):
            window, maximum = (
                self._window(layer, layer.down.taps, layer.across),
                layer.takes_maximum,
            )
        else:
            window, maximum = self._window(layer, 1, layer.across), False
        types = *map(storage_type, (layer.dtype, x.dtype)), "f32" if x.dtype.kind == "f" else "i32"
        return f"pool_line<{window}, {', '.join(types)}, {maximum:d}, {not is_pool:d}>"

    def stage(self, stage: Stage) -> str:
        layer, pixels, zero = stage.layer, 1, 0
        if isinstance(layer, Convolve):
            run = self._convolve(layer)
        elif isinstance(layer, Pool | Total):
            run = self._pool(layer)
        elif isinstance(layer, Rescale):
            pixels, lanes, clips, zero, numbers = Scales.of(layer, self.core)
            types = [*(storage_type(x.dtype) for x in (layer, *layer.operands)), "void"][:3]
            unroll = 1 if len(numbers) % 4 else 4
            options = f"{lanes}, {unroll}, {clips:d}, {bool(zero):d}, {layer.affine.divides:d}"
            run = f"rescale<{', '.join(types)}, {options}>"
        else:
            run = f"copy_line<u{8 * layer.dtype.size}>"
        return designated(
            run=run,
            constants=stage.constants,
            before=stage.before,
            size=stage.size,
            after=stage.after,
            width=layer.image.width // pixels,
            channels=layer.image.channels * pixels,
            pitches=f"{{{', '.join(str(pitch(x, self.core) * pixels) for x in layer.operands)}}}",
            zero=zero,
            lines=stage.lines,
            fill=layer.fill or 0,
            source=-1 if stage.source is None else stage.source,
        )


def chain_definition(chain: Chain, name: str) -> list[str]:
    writer = _Writer(chain, name)
    stages = [f"  {writer.stage(stage)}," for stage in chain.stages]
    return [
        *writer.lines,
        *(f"static const Chain::Stage {name}_stages[] = {{", *stages, "};"),
        f"static constexpr Chain {name} = {{{name}_stages, {chain.unit}, {chain.schedule}}};",
    ]
