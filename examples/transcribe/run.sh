#!/usr/bin/env bash
# Builds Whisper-tiny in the current folder, and transcribes English from C. Usage: run.sh SPEECH.wav
set -euo pipefail
here=$(dirname "$0")

python "$here/export.py" openai/whisper-tiny
opsmith build openai/whisper-tiny spectrogram.pt2 --name whisper -o whisper
cc "$here/main.c" -Iwhisper whisper/libwhisper.a -lm -lpthread -o transcribe
./transcribe whisper/whisper.weights tokens.txt "$1"
