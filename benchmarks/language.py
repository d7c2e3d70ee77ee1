"""Builds SmolLM2-135M with each kind of weights, and compares it with llama.cpp at equal bits.

In int4 a few of our matrices have 8 bits, and none of the peer's.

Usage: language.py LLAMA_CPP [KIND...]. The folder is llama.cpp's source, in which you have run
`cmake -B build && cmake --build build --target llama-bench llama-quantize` on this machine.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from fairness import KEEP_MEMORY
from turns import timed

import opsmith

NAME, CAPACITY, PROMPT, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 128, 32
PEERS = {"float32": "F32", "float16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
CONTEXTS = (128, 1024)
CHAT = Path(__file__).parent.parent / "examples/chat"


def speeds(folder: Path) -> list[float]:
    """Tokens a second: of a prompt, and of new ones after each context."""
    model, ids = opsmith.load(folder), np.random.default_rng(0).integers(40000, size=(1, CAPACITY))
    state = model.new_state()

    def speed(start: int, count: int, step: int) -> float:
        began = time.perf_counter()
        for at in range(start, start + count, step):
            model.forward(ids[:, at : at + step], np.arange(at, at + step), state=state)
        return count / (time.perf_counter() - began)

    speed(0, max(CONTEXTS), PROMPT)
    work = [(0, PROMPT, PROMPT), *((context, NEW, 1) for context in CONTEXTS)]
    return [statistics.mean(speed(*own) for _ in range(2)) for own in work]


def output(cores: list[int], *command: Any) -> Any:
    pinned = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
    kept = os.environ | KEEP_MEMORY
    return json.loads(subprocess.check_output(pinned, stderr=subprocess.DEVNULL, env=kept))


def peer_speeds(llama: Path, file: Path, cores: list[int]) -> list[float]:
    """The faster of its two ways to attend."""
    bench = llama / "build/bin/llama-bench", "-m", file, "-t", len(cores), "-r", 2, "-o", "json"
    work = [("-p", PROMPT, "-n", 0), *(("-p", 0, "-n", NEW, "-d", n) for n in CONTEXTS)]
    return [max(x["avg_ts"] for x in output(cores, *bench, "-fa", "0,1", *own)) for own in work]


def c_program(folder: Path) -> tuple[float, float]:
    """The seconds to its first token, and its peak memory in bytes."""
    chat = folder.with_suffix(".run")
    timed("cc", "-O2", CHAT / "main.c", "-I", folder, folder / "libchat.a", "-lm", "-o", chat)
    times = []
    for _ in range(5):
        command = [chat, folder / "chat.weights", "-1", *map(str, range(100, 116))]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
            assert run.stdout and run.stdout.readline()
            times.append(time.perf_counter() - start)
            status = Path(f"/proc/{run.pid}/status").read_text()
            run.kill()
    return statistics.median(times), 1024 * int(status.partition("VmHWM:")[2].split()[0])


def build(program: Path, kind: str, folder: Path, *options: str, **more: Any) -> float:
    command = "build", program, "--name", "chat", "--weights", kind, "-o", folder, *options
    return timed(sys.executable, "-m", "opsmith", *command, **more)


def quality(model: Any, work: Path, kinds: list[str]) -> None:
    """Perplexity on pages of Python's language reference. The peer's weights run in eager."""
    from pydoc_data.topics import topics

    import gguf
    import torch
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NAME)
    names = "execmodel", "objects", "import", "formatstrings", "debugger", "calls"
    pages = [np.array([tokenizer.encode(" ".join(topics[x].split()))[:768]]) for x in names]

    def perplexity(forward: Any) -> float:
        logits = torch.cat([torch.as_tensor(forward(ids))[0, :-1] for ids in pages])
        wanted = torch.from_numpy(np.concatenate([ids[0, 1:] for ids in pages]))
        return float(torch.nn.functional.cross_entropy(logits, wanted).exp())

    def eager(ids: Any) -> Any:
        return model(torch.from_numpy(ids), use_cache=False).logits

    def ours(ids: Any) -> Any:
        return built.forward(ids, np.arange(ids.size), state=built.new_state())

    print(f"\nPerplexity: eager {perplexity(eager):.3f}")
    for kind in kinds:
        build(work / "all.pt2", kind, work / "all", "--target", "native")
        built = opsmith.load(work / "all")
        print(f"{kind} {perplexity(ours):.3f}", flush=True)
        if kind == "float32":
            ids = pages[0][:, :32]
            for _ in range(32):
                ids = np.append(ids, ours(ids)[:, -1:].argmax(-1), 1)
            assert (eager(ids)[0, 31:-1].argmax(-1).numpy() == ids[0, 32:]).all()
    for weight in (x.data for x in model.parameters() if x.dim() == 2):
        small = gguf.GGMLQuantizationType.Q4_0
        weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), small), small))
    print(f"Q4_0 {perplexity(eager):.3f}")


def main(llama: Path, work: Path, kinds: list[str]) -> None:
    import huggingface_hub
    import torch
    import transformers

    from opsmith.frameworks.transformers.programs import programs_of

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32").eval()
    for name in ("last", "all"):
        programs = programs_of(model, capacity=CAPACITY, last_only=name == "last")
        torch.export.save(programs["forward"], work / f"{name}.pt2")
    files = huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
    convert = llama / "convert_hf_to_gguf.py", files, "--outtype", "f32", "--outfile", work / "peer"
    timed(sys.executable, *convert, stderr=subprocess.DEVNULL)
    for kind in kinds:
        folder, peer = work / kind, work / f"{kind}.gguf"
        quantise = llama / "build/bin/llama-quantize", "--pure", work / "peer", peer, PEERS[kind]
        timed(*quantise, stderr=subprocess.DEVNULL)
        cold = os.environ | {"OPSMITH_CACHE_DIR": str(work / f"{kind}.cache")}
        seconds = build(work / "last.pt2", kind, folder, env=cold)
        library, weights = ((folder / x).stat().st_size for x in ("libchat.so", "chat.weights"))
        first, peak = c_program(folder)
        peak /= weights + np.asarray(opsmith.load(folder).new_state()).size
        print(f"\n{kind}: {library:,} bytes and {weights:,} of weights, built in {seconds:.0f} s")
        print(f"first token after {first * 1e3:.0f} ms; peak memory {peak:.2f}x weights and state")
        for threads in (1, 2):
            cores = sorted(os.sched_getaffinity(0))[:threads]
            serve = sys.executable, __file__, "serve", folder
            turns = [(output(cores, *serve), peer_speeds(llama, peer, cores)) for _ in range(3)]
            pairs = np.median(turns, 0).T
            cells = (f"{a:.0f}, {b:.0f}: {a / b:.2f}x" for a, b in pairs)
            print(f"| {kind}, {threads} core(s) |", " | ".join(cells), "|", flush=True)
    with torch.no_grad():
        quality(model, work, kinds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        print(json.dumps(speeds(Path(sys.argv[2]))))
    else:
        with tempfile.TemporaryDirectory() as place:
            main(Path(sys.argv[1]).absolute(), Path(place), sys.argv[2:] or list(PEERS))
