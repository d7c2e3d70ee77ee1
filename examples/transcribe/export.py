"""Saves Whisper's log-mel spectrogram as spectrogram.pt2, and its tokens' text as tokens.txt."""

import sys
from pathlib import Path

import torch
import transformers

PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"


class Spectrogram(torch.nn.Module):
    """From 30 seconds of 16-bit samples to what the encoder takes."""

    def __init__(self, extractor):
        super().__init__()
        self.hop, self.window = extractor.hop_length, torch.hann_window(extractor.n_fft)
        self.filters = torch.tensor(extractor.mel_filters.T, dtype=torch.float32)

    def forward(self, samples):
        size = len(self.window)
        bins = torch.stft(samples / 32768, size, self.hop, window=self.window, return_complex=True)
        power = torch.view_as_real(bins[..., :-1]).square().sum(-1)
        level = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(level, level.max() - 8) + 4) / 4


def export(processor, suppressed, folder):
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    example = torch.randint(-999, 999, (1, extractor.n_samples), dtype=torch.int16)
    program = torch.export.export(Spectrogram(extractor), (example,))
    torch.export.save(program, folder / "spectrogram.pt2")
    # The first line has the prompt. A line for each token follows, up to the one that ends a text.
    prompt = " ".join(map(str, tokenizer.convert_tokens_to_ids(list(PROMPT))))
    # It is empty if the token is never to be chosen, as the brackets round a noise's name are.
    texts = (
        "" if k in suppressed else tokenizer.decode([k]).replace("\n", " ")
        for k in range(tokenizer.eos_token_id)
    )
    (folder / "tokens.txt").write_text("\n".join([prompt, *texts, ""]), encoding="utf-8")


if __name__ == "__main__":
    unwanted = transformers.GenerationConfig.from_pretrained(sys.argv[1]).suppress_tokens
    export(transformers.AutoProcessor.from_pretrained(sys.argv[1]), set(unwanted), Path())
