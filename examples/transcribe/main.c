/* Transcribes the first 30 seconds of a WAV file: 16 kHz, 16 bits, one channel. run.sh builds it.
 * Usage: transcribe whisper.weights tokens.txt SPEECH.wav */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "whisper.h"

enum { RATE = 16000, SAMPLES = 30 * RATE, PROMPT = 4, MOST_TOKENS = 224, MOST_WORDS = 1 << 16 };

static void fail(const char* problem) { fprintf(stderr, "%s\n", problem), exit(1); }

static void check(whisper_status status) {
  if (status != WHISPER_OK) fail(whisper_last_error());
}

static DLTensor allocated(whisper_shape* shape) {
  size_t count = 1;
  for (int d = 0; d < shape->ndim; d++) count *= shape->shape[d];
  void* memory = calloc(count, shape->dtype.bits / 8);
  return (DLTensor){memory, {kDLCPU, 0}, shape->ndim, shape->dtype, shape->shape, NULL, 0};
}

static void read_samples(const char* path, int16_t* samples) {
  struct {
    char name[4];
    uint32_t bytes;
  } chunk;
  struct {
    uint16_t coding, channels;
    uint32_t rate, bytes_a_second;
    uint16_t bytes_a_frame, bits;
  } format = {0};
  FILE* file = fopen(path, "rb");
  if (!file) perror(path), exit(1);
  for (long at = 12; !fseek(file, at, SEEK_SET) && fread(&chunk, sizeof chunk, 1, file);) {
    if (!memcmp(chunk.name, "fmt ", 4) && !fread(&format, sizeof format, 1, file)) break;
    if (!memcmp(chunk.name, "data", 4)) {
      if (format.channels != 1 || format.rate != RATE || format.bits != 16) break;
      if (fread(samples, 2, chunk.bytes / 2 < SAMPLES ? chunk.bytes / 2 : SAMPLES, file)) return;
    }
    at += sizeof chunk + chunk.bytes + chunk.bytes % 2;
  }
  fail("it must be a WAV file of 16 kHz, 16 bits and one channel");
}

/* Gives the count of the words, which is also the token that ends a text. */
static int read_tokens(const char* path, int64_t* prompt, char** words) {
  FILE* file = fopen(path, "r");
  if (!file) perror(path), exit(1);
  for (long k = 0, token; k < PROMPT; prompt[k++] = token)
    if (fscanf(file, "%ld%*c", &token) != 1) fail("the tokens' file has no prompt");
  int count = 0;
  for (size_t room = 0; count < MOST_WORDS && getline(words + count, &room, file) > 0; room = 0)
    strtok(words[count++], "\n");
  return count;
}

int main(int count, char** given) {
  if (count != 4) return fprintf(stderr, "usage: %s WEIGHTS TOKENS WAV\n", given[0]), 2;
  static char* words[MOST_WORDS];
  int64_t tokens[MOST_TOKENS + 1], positions[MOST_TOKENS];
  const int last = read_tokens(given[2], tokens, words);
  whisper_shape sound = {{kDLInt, 16, 1}, 2, {1, SAMPLES}}, shapes[3];
  DLTensor samples = allocated(&sound);
  read_samples(given[3], samples.data);

  whisper_context context = {0};
  size_t workspace_bytes;
  check(whisper_load_weights(given[1]));
  void* state = malloc(whisper_state_bytes());
  check(whisper_state_init(state));
  check(whisper_spectrogram_infer(&context, &samples, shapes, &workspace_bytes));
  DLTensor features = allocated(shapes);
  check(whisper_spectrogram_out(&context, &samples, &features));
  check(whisper_encode_infer(&context, state, &features, shapes + 1, &workspace_bytes));
  DLTensor encoded = allocated(shapes + 1), logits = {0};
  check(whisper_encode_out(&context, state, &features, &encoded));

  for (int k = 0; k < MOST_TOKENS; k++) positions[k] = k;
  for (int done = 0, end = PROMPT; end <= MOST_TOKENS; done = end++) {
    int64_t shape[] = {1, end - done};
    DLTensor ids = {tokens + done, {kDLCPU, 0}, 2, {kDLInt, 64, 1}, shape, NULL, 0};
    DLTensor places = {positions + done, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape + 1, NULL, 0};
    if (!logits.data) {
      check(whisper_decode_infer(&context, state, &ids, &places, shapes + 2, &workspace_bytes));
      logits = allocated(shapes + 2);
    }
    check(whisper_decode_out(&context, state, &ids, &places, &logits));
    const float* scores = logits.data;
    int best = done ? last : 0; /* a text neither ends at once nor starts with a bare space */
    for (int token = 0; token < last; token++)
      if (scores[token] > scores[best] && *words[token] != '\n' &&
          (done || strcmp(words[token], " ")))
        best = token;
    if (best == last) break;
    fputs(words[tokens[end] = best], stdout);
  }
  putchar('\n');
  return 0;
}
