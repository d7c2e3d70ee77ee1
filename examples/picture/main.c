/* Says what a picture shows. It reads a binary PPM file, which most image programs write.
 * Usage: main classifier.weights labels.txt picture.ppm */
#include <stdio.h>
#include <stdlib.h>

#include "classifier.h"

static void fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why), exit(1);
}

static void check(classifier_status status) {
  if (status != CLASSIFIER_OK) fail("the model", classifier_last_error());
}

static FILE* opened(const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file) perror(path), exit(1);
  return file;
}

/* A header may have comments between its numbers. */
static int header_number(FILE* file) {
  int number = 0;
  char mark;
  while (fscanf(file, " %c", &mark) == 1 && mark == '#')
    while (!feof(file) && fgetc(file) != '\n') continue;
  ungetc(mark, file);
  return fscanf(file, "%5d", &number) == 1 ? number : 0;
}

static void* read_pixels(const char* path, int64_t* shape) {
  FILE* file = opened(path);
  if (fgetc(file) != 'P' || fgetc(file) != '6') fail(path, "not a binary PPM file");
  shape[1] = header_number(file), shape[0] = header_number(file), shape[2] = 3;
  if (shape[0] < 1 || shape[1] < 1 || header_number(file) != 255) fail(path, "not 8-bit pixels");
  fgetc(file);
  const size_t bytes = shape[0] * shape[1] * 3;
  void* pixels = malloc(bytes);
  if (!pixels || fread(pixels, 1, bytes, file) != bytes) fail(path, "cannot read all its pixels");
  return pixels;
}

int main(int count, char** words) {
  if (count != 4) return fprintf(stderr, "usage: %s WEIGHTS LABELS PICTURE\n", words[0]), 2;
  check(classifier_load_weights(words[1]));

  int64_t shape[3], five = 5, classes[5];
  float chances[5];
  DLTensor picture = {read_pixels(words[3], shape), {kDLCPU, 0}, 3, {kDLUInt, 8, 1}, shape};
  DLTensor first = {chances, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &five};
  DLTensor second = {classes, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &five};
  check(classifier_forward_out(NULL, &picture, &first, &second));

  FILE* labels = opened(words[2]);
  for (int i = 0; i < 5; i++, rewind(labels)) {
    char label[256];
    for (int64_t line = 0; line <= classes[i]; line++)
      if (!fgets(label, sizeof label, labels)) fail(words[2], "too few labels");
    printf("%.4f %s", chances[i], label);
  }
  return 0;
}
