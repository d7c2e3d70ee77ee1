"""Builds text, image and speech models at each precision, and races ONNX Runtime and OpenVINO.

Every ratio is a peer's time over ours. An error is the norm of the difference from eager PyTorch in
float32, relative to that result's, on inputs that no calibration saw. The int8 peers are OpenVINO
after NNCF, and ONNX Runtime after its own quantiser.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from charts import COLOURS, GREY, Bar, bar_chart
from model_zoo import BATCHES, HUB, export
from turns import race, serve, timed

PEERS = {
    "float32": ("onnxruntime:float32", "openvino:float32"),
    "bfloat16": ("onnxruntime:float32", "openvino:bfloat16"),
    "int8": ("onnxruntime:float32", "openvino:int8", "onnxruntime:int8"),
}


def forward(contender: str, folder: Path, threads: int) -> Callable[[Any], Any]:
    library, precision = contender.split(":")
    if library == "opsmith":
        import opsmith

        return opsmith.load(folder / precision).forward  # type: ignore[no-any-return]
    if library == "openvino":
        import openvino

        core = openvino.Core()
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        if precision != "int8":  # there its default stands, which is bfloat16 where the CPU has it
            settings["INFERENCE_PRECISION_HINT"] = "f32" if precision == "float32" else "bf16"
        file = folder / ("int8.xml" if precision == "int8" else "model.onnx")
        request = core.compile_model(file, "CPU", settings).create_infer_request()
        return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    file = folder / ("int8.onnx" if precision == "int8" else "model.onnx")
    session = onnxruntime.InferenceSession(file, options)
    return lambda x: session.run(None, {"x": x})[0]


def quantise_peers(folder: Path) -> None:
    """Each as its manual advises for that kind of model."""
    import nncf
    import onnx
    import openvino
    from onnxruntime import quantization

    samples = list(np.load(folder / "calibration.npz")["x"])
    is_transformer = folder.name not in ("resnet", "mobilenet")
    model = nncf.quantize(
        openvino.Core().read_model(folder / "model.onnx"),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    openvino.save_model(model, folder / "int8.xml", compress_to_fp16=False)
    source = onnx.load(folder / "model.onnx")
    del source.graph.value_info[:]  # the quantiser transposes weights, and then trips over these
    if is_transformer:
        kinds = ["MatMul", "Gemm"]
        return quantization.quantize_dynamic(source, folder / "int8.onnx", kinds, per_channel=True)
    feeds = ({"x": x} for x in samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, folder / "int8.onnx", Reader(), per_channel=True, activation_type=unsigned
    )


def prepare(folder: Path, precision: str, flags: list[str], rebuilds: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        export(folder.name, folder)
    if precision == "int8" and not (folder / "int8.onnx").exists():
        quantise_peers(folder)
    if rebuilds or not (folder / precision).exists():
        build = "-m", "opsmith", "build", "model.pt2", "--target", "native", "-o", precision
        calibration = ("--calibrate", "calibration.npz") * (precision == "int8")
        timed(sys.executable, *build, "--precision", precision, *calibration, *flags, cwd=folder)


def pair_of_bars(name: str, precision: str, times: Sequence[float]) -> list[Bar]:
    ours, *theirs = times
    least, peer = min(zip(theirs, PEERS[precision], strict=True))
    colour = COLOURS[list(PEERS).index(precision)]
    return [
        Bar(f"{name}, {precision}: opsmith", theirs[0] / ours, colour),
        Bar(peer.split(":")[0], theirs[0] / least, GREY),
    ]


def main(work: Path, options: argparse.Namespace) -> None:
    cores, bars = options.cores or (1, 2), []
    for precision in options.precision or PEERS:
        contenders, ratios = (f"opsmith:{precision}", *PEERS[precision]), []
        print(f"\n| {precision}, ms |", " | ".join(contenders), "| against the first | the best |")
        for name in options.models or HUB:
            prepare(work / name, precision, ["--winograd"] * options.winograd, options.rebuild)
            for threads in cores:
                turns = race(
                    __file__, work / name, threads, contenders, len(BATCHES), options.turns
                )
                if threads == cores[0]:
                    bars += pair_of_bars(name, precision, turns.least[0])
                for batch, times in zip(BATCHES, turns.least, strict=True):
                    ratios.append((times[1] / times[0], min(times[1:]) / times[0]))
                    cells = [f"{t * 1e3:.2f}" for t in times] + [f"{x:.2f}x" for x in ratios[-1]]
                    print(f"| {name}, batch {batch}, {threads} core(s) |", " | ".join(cells), "|")
            errors = " | ".join(f"{error:.1e}" for error in turns.errors[-1])
            print(f"| {name}, error | {errors} | | |", flush=True)
        for against, own in zip(
            ("float32 ONNX Runtime", "the best peer"), np.transpose(ratios), strict=True
        ):
            mean = statistics.geometric_mean(own)
            print(f"Against {against}: geometric mean {mean:.2f}x, least {min(own):.2f}x")
    if options.chart:
        title = "Speed at batch 1, beside the best peer at each precision"
        drawn = bar_chart(title, cores[0], "ONNX Runtime in float32", bars)
        options.chart.write_text(drawn, encoding="utf-8")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        place = Path(sys.argv[3])
        inputs = [np.load(place / f"input{index}.npy") for index in range(len(BATCHES))]
        tolerance = 2e-3 if sys.argv[2] == "opsmith:float32" else 1e9  # its error is printed
        serve(forward(sys.argv[2], place, int(sys.argv[4])), inputs, place, tolerance)
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("models", nargs="*", help=f"any of {', '.join(HUB)}")
        parser.add_argument("--precision", action="append", choices=PEERS)
        parser.add_argument("--cores", action="append", type=int)
        parser.add_argument("--turns", type=int, default=3)
        parser.add_argument("--winograd", action="store_true")
        parser.add_argument("--work", type=Path, help="a folder that keeps the files for a rerun")
        parser.add_argument("--rebuild", action="store_true", help="our libraries in that folder")
        parser.add_argument("--chart", type=Path, help="draw the results in this SVG file")
        given = parser.parse_args()
        with tempfile.TemporaryDirectory() as temporary:
            main((given.work or Path(temporary)).absolute(), given)
