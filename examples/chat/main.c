/* Continues a prompt with top-k sampling, and prints each new token's id. chat.py builds the
 * library, and prints the ids for a question.
 *
 *   cc main.c -IFOLDER FOLDER/libchat.a -lm -lpthread -o chat
 *   ./chat FOLDER/chat.weights LAST_ID PROMPT_ID... */
#define _DEFAULT_SOURCE
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "chat.h"

enum { TOP_K = 20, MOST_TOKENS = 200 };

static void check(chat_status status) {
  if (status != CHAT_OK) fprintf(stderr, "%s\n", chat_last_error()), exit(1);
}

/* With large pages, clearing the state takes a fraction of the time. */
static void* allocated(size_t bytes) {
  void* memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) perror("mmap"), exit(1);
  madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

static int64_t sample(const float* logits, int64_t count) {
  int64_t best[TOP_K + 1];
  int found = 0;
  for (int64_t id = 0; id < count; id++) {
    int at = found;
    for (; at > 0 && logits[best[at - 1]] < logits[id]; at--) best[at] = best[at - 1];
    best[at] = id;
    found += found < TOP_K;
  }
  double total = 0;
  int64_t chosen = best[0];
  for (int k = 0; k < found; k++) {
    const double weight = exp((logits[best[k]] - logits[best[0]]) / 0.7);
    if (drand48() * (total += weight) < weight) chosen = best[k];
  }
  return chosen;
}

int main(int argc, char** argv) {
  if (argc < 4) return fprintf(stderr, "usage: %s WEIGHTS LAST_ID PROMPT_ID...\n", argv[0]), 2;
  check(chat_load_weights(argv[1]));
  void* state = allocated(chat_state_bytes());
  check(chat_state_init(state));

  int64_t shape[2] = {1, argc - 3}, ids[argc], positions[argc], used = 0;
  for (int k = 3; k < argc; k++) ids[k - 3] = atoll(argv[k]);
  const DLDevice cpu = {kDLCPU, 0};
  const DLDataType int64 = {kDLInt, 64, 1};
  const DLTensor tokens = {ids, cpu, 2, int64, shape},
                 places = {positions, cpu, 1, int64, shape + 1};
  chat_shape result;
  check(chat_forward_infer(NULL, state, &tokens, &places, &result, NULL));
  const int64_t vocabulary = result.shape[2];
  DLTensor logits = {allocated(vocabulary * sizeof(float)), cpu, 3, result.dtype, result.shape};

  for (int turn = 0; turn < MOST_TOKENS; turn++, shape[1] = 1) {
    for (int k = 0; k < shape[1]; k++) positions[k] = used++;
    check(chat_forward_out(NULL, state, &tokens, &places, &logits));
    if ((ids[0] = sample(logits.data, vocabulary)) == atoll(argv[2])) break;
    printf("%lld\n", (long long)ids[0]), fflush(stdout);
  }
  return 0;
}
