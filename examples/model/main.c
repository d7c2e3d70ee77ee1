/* Runs an encoder on token numbers, and prints the start of the first token's embedding.
 * Usage: main minilm.weights 101 7592 102 */
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

static void check(minilm_status status) {
  if (status != MINILM_OK) fprintf(stderr, "%s\n", minilm_last_error()), exit(1);
}

static DLTensor allocated(minilm_shape* shape) {
  size_t bytes = shape->dtype.bits / 8;
  for (int d = 0; d < shape->ndim; d++) bytes *= shape->shape[d];
  return (DLTensor){malloc(bytes), {kDLCPU, 0}, shape->ndim, shape->dtype, shape->shape, NULL, 0};
}

int main(int count, char** words) {
  if (count < 3) return fprintf(stderr, "usage: %s WEIGHTS TOKEN...\n", words[0]), 2;
  check(minilm_load_weights(words[1]));

  minilm_shape tokens = {{kDLInt, 64, 1}, 2, {1, count - 2}}, results[2];
  DLTensor ids = allocated(&tokens), mask = allocated(&tokens);
  for (int i = 2; i < count; i++) {
    ((int64_t*)ids.data)[i - 2] = atoll(words[i]);
    ((int64_t*)mask.data)[i - 2] = 1;
  }

  minilm_context context = {0};
  check(minilm_forward_infer(&context, &ids, &mask, results, &context.workspace_bytes));
  context.workspace = malloc(context.workspace_bytes);
  DLTensor hidden = allocated(&results[0]), pooled = allocated(&results[1]);
  check(minilm_forward_out(&context, &ids, &mask, &hidden, &pooled));

  for (int i = 0; i < 4; i++) printf("%.6f\n", ((float*)hidden.data)[i]);
  return 0;
}
