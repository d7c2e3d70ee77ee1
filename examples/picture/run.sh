#!/usr/bin/env bash
# Builds ResNet-50 in the current folder, and classifies a picture from C. Usage: run.sh PICTURE.ppm
set -euo pipefail
here=$(dirname "$0")

python "$here/export.py"
opsmith build classifier.pt2 --name classifier -o classifier
cc "$here/main.c" -Iclassifier classifier/libclassifier.a -lm -lpthread -o classify
./classify classifier/classifier.weights labels.txt "$1"
