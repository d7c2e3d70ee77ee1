"""Folders of transformers, with small models of random weights."""

import numpy as np
import pytest
import torch
import transformers
from support import refused

import opsmith as ops
from opsmith.cli.build import build
from opsmith.errors import FileError

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 90}
BERT = transformers.BertConfig(**SIZES, intermediate_size=8, initializer_range=0.3)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def built_from(kind, config, folder, *processors, **options):
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for part in (model, *processors):
        part.save_pretrained(folder / "m")
    build(folder / "dist", [folder / "m"], target="native", **options)
    return model, ops.load(folder / "dist")


def assert_decodes(model, built, state, inputs):
    built.encode(inputs.numpy(), state=state)
    ids = torch.tensor([[3, 7, 1, 9, 4]])
    wanted = model(inputs, decoder_input_ids=ids).logits
    for a, b in ((0, 3), (3, 4), (4, 5)):
        got = built.decode(ids[:, a:b].numpy(), np.arange(a, b), state=state)
        np.testing.assert_allclose(got, wanted[:, b - 1 : b], atol=1e-4)


@pytest.mark.slow
def test_a_text_classifier(tmp_path):
    tokenizer = transformers.BertTokenizer()
    model, built = built_from(transformers.BertForSequenceClassification, BERT, tmp_path, tokenizer)
    ids = torch.arange(21).view(3, 7)
    given = ids, (ids % 7 < 4 + ids // 7).long(), ids % 2
    got = built.forward(*(x.numpy() for x in given))
    np.testing.assert_allclose(got, model(*given).logits, atol=1e-5)


@pytest.mark.slow
def test_an_image_classifier(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    kind, x = transformers.ResNetForImageClassification, torch.randn(3, 3, 32, 32)
    model, built = built_from(kind, config, tmp_path, processor)
    np.testing.assert_allclose(built.forward(x.numpy()), model(x).logits, atol=1e-5)


@pytest.mark.slow
def test_a_second_shorter_text_does_not_see_the_first(tmp_path):
    config = transformers.T5Config(**SIZES, d_kv=8, d_ff=8, num_decoder_layers=1)
    model, built = built_from(
        transformers.T5ForConditionalGeneration, config, tmp_path, capacity=16
    )
    state = built.new_state()
    for length in (11, 2):
        assert_decodes(model, built, state, torch.arange(length)[None] + length)


@pytest.mark.slow
def test_conversations_keep_their_own_positions(tmp_path):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=8, num_key_value_heads=1)
    config.initializer_range = 0.3
    kind = transformers.LlamaForCausalLM
    model, built = built_from(kind, config, tmp_path, capacity=16, sequences=3)
    ids, state = np.random.default_rng(0).integers(90, size=(3, 12)), built.new_state()
    wanted, used = model(torch.tensor(ids)).logits.numpy(), np.zeros(3, int)
    for first, count, length in (2, 1, 5), (0, 1, 2), (0, 3, 1), (1, 2, 3), (0, 3, 1):
        rows = np.arange(first, first + count)[:, None]
        positions = used[rows] + np.arange(length)
        got = built.forward(ids[rows, positions], positions, first, state=state)
        np.testing.assert_allclose(got, wanted[rows, positions[:, -1:]], atol=1e-4)
        used[rows] += length
    before = np.array(state)
    for first, position in (2, 0), (-1, 0), (0, 16):
        with pytest.raises(ops.OpsmithError):
            built.forward(ids[:2, :1], np.full((2, 1), position), first, state=state)
    assert (np.array(state) == before).all()


@pytest.mark.slow
def test_speech(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    options = {f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in sizes.items()}
    options |= {"pad_token_id": 0, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 50}
    config = transformers.WhisperConfig(vocab_size=90, init_std=0.3, **options)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    kind = transformers.WhisperForConditionalGeneration
    model, built = built_from(kind, config, tmp_path, extractor)
    assert_decodes(model, built, built.new_state(), torch.randn(1, 8, 100))


def test_what_is_refused(tmp_path):
    def building(**options):
        return lambda: build(tmp_path / "dist", [tmp_path], target="native", **options)

    refused(FileError, "no folder or hub name of a transformers model", building())
    transformers.BertModel(BERT).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.architectures = ["BertForSequenceClassification"]
    config.save_pretrained(tmp_path)
    refused(FileError, "lack classifier.weight, classifier.bias", building())
    transformers.AutoModelForCausalLM.from_config(
        transformers.GPT2Config(**SIZES, n_positions=20)
    ).save_pretrained(tmp_path)
    refused(ops.OpsmithError, "more than its 20 positions", building(capacity=21))
    (weights := tmp_path / "model.safetensors").write_bytes((whole := weights.read_bytes())[:-9])
    refused(FileError, "its weights cannot be read", building())
    weights.write_bytes(whole)
    transformers.GPT2Config(**SIZES, n_positions=30).save_pretrained(tmp_path)
    refused(FileError, "config.json does not fit the shape of wpe.weight", building())


@pytest.mark.slow
def test_a_model_of_texts_and_images(tmp_path):
    text = {**SIZES, "intermediate_size": 8, "eos_token_id": 2}
    vision = {**text, "image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=4)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    model, built = built_from(transformers.CLIPModel, config, tmp_path, processor)
    ids, pixels = torch.arange(28).view(4, 7), torch.randn(1, 3, 16, 16)
    got = built.forward(ids.numpy(), pixels.numpy(), np.ones((4, 7), np.int64))
    np.testing.assert_allclose(got[0], model(ids, pixels).logits_per_image, atol=1e-4)
