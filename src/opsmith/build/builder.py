"""`opsmith build`, from sources and a selection to a finished folder."""

import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import opsmith
from opsmith.build import folder as folders
from opsmith.build import interface, steps, toolchain, torch_source
from opsmith.build.exports import Export
from opsmith.build.footprint import Footprint
from opsmith.build.library_source import write_sources
from opsmith.build.models import Models
from opsmith.build.platforms import Platform
from opsmith.build.toolchain import Progress
from opsmith.build.weights import DIGEST, Share, Weights
from opsmith.errors import InvalidValueError
from opsmith.native_tables import NATIVE

MAX_NAME = 64


@dataclass(frozen=True)
class Report:
    library: Path
    rows: list[tuple[str, str, int]]  # operator, signature, bytes; a shared kernel counts once
    kernels: Counter[str]  # bytes of each kind
    footprint: Footprint
    weights: list[Share]
    trials: list[str]  # how each model did on its example


def check_name(name: str) -> None:
    if not re.fullmatch(rf"[A-Za-z]\w{{0,{MAX_NAME - 1}}}", name, re.ASCII):
        raise InvalidValueError(
            f"--name starts every C symbol, so it is a letter and then up to {MAX_NAME - 1} "
            f"letters, digits or underscores, not {name!r}"
        )
    if name.upper() in ("F", "R", "W", "X"):
        raise InvalidValueError(
            f"--name {name} would define {name.upper()}_OK, as <unistd.h> does; pick another"
        )


def _described(name: str, export: Export) -> list[dict[str, Any]]:
    signatures = [
        {
            "text": s.text,
            "promotion": s.promotion,
            "inputs": s.tensors,
            "outputs": [d.name for d in s.outputs],
            "lists": s.results,
        }
        | ({"conditions": s.bounds} if s.procedure else {})
        for s in export.signatures
    ]
    procedures = [s.procedure for s in export.signatures if s.procedure]
    return [
        {
            "name": variant.schema.name.qualified,
            "schema": str(variant.schema),
            "function": f"{name}_{export.function}",
            "infer": f"{name}_{export.infer}",
            "has_state": export.has_state,
            "elementwise": export.signatures[0].is_elementwise,
            "takes_any_order": all(s.takes_any_order for s in export.signatures),
            "results": [
                {"type": str(result.type), "argument": target and target.name}
                for result, target in zip(variant.results, variant.destinations, strict=True)
            ],
            "signatures": signatures,
        }
        | ({"errors": dict(x for own in procedures for x in own.error_kinds)} if procedures else {})
        | ({"result_sizes": export.result_sizes} if export.result_sizes else {})
        | ({"has_room": True} if export.has_room else {})
        for variant in export.variants
    ]


def build(
    name: str,
    platform: Platform,
    exports: Sequence[Export],
    output: Path,
    progress: Progress,
    torch: bool = False,
    model: Models | None = None,
) -> Report:
    with folders.replacing(output) as (folder, work):
        weights = None if model is None else Weights(model.state)
        sources = write_sources(name, platform, exports, weights)
        in_file = None if platform.is_bare else weights
        if in_file:
            in_file.save(folder / f"{name}.weights")
        if model:
            model.used.save(folder / "selected_operators.yaml")
        if model and platform.system:
            (folder / steps.FILE).write_text(json.dumps(model.steps) + "\n")
        if torch:
            sources.files[torch_source.FILE] = torch_source.registration(name, exports)
        texts = {f"src/{path}": text for path, text in sources.files.items()}
        texts[f"{name}.h"] = interface.header(name, exports, bool(in_file))
        texts["CMakeLists.txt"] = toolchain.cmake_lists(name, platform, sources)
        for path, text in texts.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        for header in NATIVE.glob("*/*.h"):
            if header.parent.name != "extension" and header.name != "api.h":
                shutil.copyfile(header, folder / "src/include" / header.name)
        footprint = toolchain.compile_and_link(name, platform, sources, folder, work, progress)
        if platform.is_bare:
            text = interface.header(name, exports, False, footprint.stack)
            (folder / f"{name}.h").write_text(text, encoding="utf-8")
        manifest = {
            "format_version": folders.FORMAT,
            "generator": folders.GENERATOR,
            "opsmith_version": opsmith.__version__,
            "name": name,
            "machine": platform.machine,
            "system": platform.system,
            "instruction_sets": [isa.name for isa in platform.isas],
            "cuda_architectures": platform.gpus,
            "weights": in_file and f"{name}.weights",
            "weights_sha256": in_file and in_file.header[DIGEST].hex(),
            "checks_weights": bool(in_file),
            "library": platform.library_name(name),
            "library_sha256": hashlib.sha256(
                (folder / platform.library_name(name)).read_bytes()
            ).hexdigest(),
            "operators": [entry for export in exports for entry in _described(name, export)],
            "files": folders.files_in(folder),
        }
        (folder / folders.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        shares = sorted(weights.shares(), key=lambda share: -share.bytes) if weights else []
        trials = [trial.run(folder, platform, shares) for trial in model.trials] if model else []
    sizes, kinds = dict(footprint.kernels), Counter[str]()
    for file, size in sizes.items():
        kinds[sources.kinds[file]] += size
    rows = [
        (
            export.variants[-1].schema.name.qualified,
            s.with_bounds if s.procedure else s.text,
            sum(sizes.pop(f, 0) for own in s.programs for f in sources.uses[id(own)]),
        )
        for export in exports
        for s in export.signatures
    ]
    return Report(output / platform.library_name(name), rows, kinds, footprint, shares, trials)
