"""Language models with a cache, small and with random weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import cli, refused, run

import opsmith as ops
from opsmith.cli.build import build
from opsmith.frameworks.transformers.programs import programs_of
from opsmith.operators.modules import run_file

CHAT = Path(__file__).parents[2] / "examples/chat"
CAPACITY = 48
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 90}
SIZES |= {"intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"bos_token_id": 1, "eos_token_id": 1, "tie_word_embeddings": True}
OPTIONS = {
    "gpt2": {"num_hidden_layers": 1, "num_key_value_heads": 4},
    "qwen3": {"num_hidden_layers": 1, "head_dim": 8},
    "mixtral": {"num_hidden_layers": 1, "num_local_experts": 4},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
IDS = torch.randint(90, (1, CAPACITY), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def made(kind, folder, dtype=torch.float32, last_only=False):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS.get(kind, {}))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if last_only:
        model.save_pretrained(folder / "m")
        build(folder / "dist", [folder / "m"], name="chat", target="native", capacity=CAPACITY)
    else:
        program = programs_of(model, capacity=CAPACITY, last_only=False)["forward"]
        torch.export.save(program, folder / "m.pt2")
        build(folder / "dist", [folder / "m.pt2"], name="chat", target="native")
    return model.requires_grad_(False), ops.load(folder / "dist")


def fed(built, state, *ends, start=0):
    spans = zip((start, *ends), ends, strict=False)
    parts = [built.forward(IDS[:, a:b].numpy(), np.arange(a, b), state=state) for a, b in spans]
    return np.concatenate(parts, 1).astype(np.float32)


def weights_against_parameters(model, folder):
    return (folder / "dist/chat.weights").stat().st_size / sum(x.nbytes for x in model.parameters())


@pytest.mark.slow(every=4)
@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "qwen3", "mixtral"])
def test_a_prompt_and_then_single_tokens(kind, tmp_path):
    dtype = torch.bfloat16 if kind == "qwen3" else torch.float32
    model, built = made(kind, tmp_path, dtype)
    assert weights_against_parameters(model, tmp_path) < 1.15
    got = fed(built, built.new_state(), 29, 30, 31, 35, 47, 48)
    wanted = model.float()(IDS).logits
    np.testing.assert_allclose(got, wanted, atol=0.1 if kind == "qwen3" else 1e-4)


@pytest.mark.slow
def test_states_and_the_example(tmp_path):
    model, built = made("llama", tmp_path, last_only=True)
    wanted, state = model(IDS).logits.numpy(), built.new_state()
    fed(built, state, 9)
    before = np.array(state)

    def go_on(end):
        got = fed(built, state.copy(), end, end + 1, start=9)
        np.testing.assert_allclose(got, wanted[:, end - 1 : end + 1], atol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(go_on, range(10, 47, 3)))
    for ids, first in (([1, 2, 3], 46), ([1], CAPACITY), ([1], -1), ([1, 90], 9)):
        with pytest.raises(ValueError, match="out of bounds"):
            built.forward(np.array([ids]), np.arange(len(ids)) + first, state=state)
    assert np.array_equal(state, before)
    state.reset()
    assert np.array_equal(state, built.new_state()) and not np.asarray(state).any()
    refused(TypeError, "state", lambda: built.forward(IDS[:, :1].numpy(), np.arange(1)))
    refused(TypeError, "new_state", lambda: fed(built, before, 1))

    # Rows that were not used yet are neither read nor written.
    np.asarray(state)[:] = 0xFF
    np.testing.assert_allclose(fed(built, state, 20, 21), wanted[:, 19:21], atol=1e-4)
    assert np.isnan(np.asarray(state).view(np.float32)).mean() > 0.5

    dist, main = tmp_path / "dist", tmp_path / "main"
    run("cc", CHAT / "main.c", f"-I{dist}", dist / "libchat.a", "-lm", "-lpthread", "-o", main)
    printed = run(main, dist / "chat.weights", -1, 1, 2, 3, fails=True).splitlines()
    assert len(printed) == CAPACITY - 1 and "out of bounds" in printed[-1]
    ids = torch.tensor([[1, 2, 3, *map(int, printed[:9])]])
    assert (model(ids).logits[0, 2:-1].topk(20).indices == ids[0, 3:, None]).any(1).sum() == 9
    tokens = run_file(CHAT / "chat.py")["generate"](built, [1, 2, 3], 1, 0)
    ids = torch.tensor([[1, 2, 3, *(next(tokens) for _ in range(9))]])
    assert torch.equal(model(ids).logits[0, 2:-1].argmax(1), ids[0, 3:])


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder = model.encoder

    def forward(self, ids):
        return self.encoder(ids)[0]


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, encoded):
        return self.model(decoder_input_ids=ids, encoder_outputs=(encoded,), use_cache=False)[0]


@pytest.mark.slow
@torch.no_grad()
def test_an_encoder_and_a_decoder_share_weights(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=2000, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    source, target = ({1: torch.export.Dim(name, max=CAPACITY)} for name in ("source", "target"))
    programs = {
        "encoder": (Encoder(model), (IDS[:, :5].clone(),), [source]),
        "decoder": (Decoder(model), (IDS[:, :3].clone(), torch.ones(1, 5, 32)), [target, source]),
    }
    for name, (module, example, dims) in programs.items():
        program = torch.export.export(module, example, dynamic_shapes=dims)
        torch.export.save(program, tmp_path / f"{name}.pt2")
    build(tmp_path / "dist", sorted(tmp_path.glob("*.pt2")), name="chat", target="native")
    built = ops.load(tmp_path / "dist")
    assert weights_against_parameters(model, tmp_path) < 1.1
    for given, answered in ((IDS[:, :1], IDS[:, :1]), (IDS[:, :30], IDS[:, 30:])):
        got = built.decoder(answered.numpy(), built.encoder(given.numpy()))
        np.testing.assert_allclose(got, model(given, decoder_input_ids=answered)[0], atol=1e-4)


@pytest.mark.slow
def test_experts_in_small_weights(tmp_path):
    model, _ = made("mixtral", tmp_path)
    run_cli = "build", tmp_path / "m.pt2", "--name", "chat", "--target", "native"
    cli(*run_cli, "--weights", "int8", "-o", tmp_path / "dist")
    built = ops.load(tmp_path / "dist")
    assert weights_against_parameters(model, tmp_path) < 0.45
    errors = abs(fed(built, built.new_state(), 20, 21, 48) - model(IDS).logits.numpy())
    assert np.median(errors) < 0.03
