/* Runs model.py's computation with the built library. Every buffer has exactly its size. */
#include <stdio.h>
#include <stdlib.h>

#include "mylib.h"

static DLTensor tensor(float* data, int ndim, int64_t* shape) {
  return (DLTensor){.data = data,
                    .device = {kDLCPU, 0},
                    .ndim = ndim,
                    .dtype = {kDLFloat, 32, 1},
                    .shape = shape};
}

static void check(mylib_status status) {
  if (status == MYLIB_OK) return;
  fprintf(stderr, "%s\n", mylib_last_error());
  exit(1);
}

int main(void) {
  float xs[] = {1, 2, 3, 4, 5, 6}, gates[6], hiddens[6], ws[] = {1, 0, 0, 1, 0.5f, -0.5f},
        bs[] = {0, 1};
  int64_t x_shape[] = {2, 3}, w_shape[] = {3, 2}, b_shape[] = {2};
  for (int i = 0; i < 6; i++) gates[i] = 1 / xs[i];
  DLTensor x = tensor(xs, 2, x_shape), gate = tensor(gates, 2, x_shape),
           hidden = tensor(hiddens, 2, x_shape);
  DLTensor w = tensor(ws, 2, w_shape), b = tensor(bs, 1, b_shape);
  check(mylib_swiglu_out(NULL, &x, &gate, 1.0, &hidden));

  mylib_context context = {0};
  mylib_shape shape;
  check(mylib_classify_infer(&context, &hidden, &w, &b, &shape, &context.workspace_bytes));
  int64_t count = shape.shape[0] * shape.shape[1];
  float* scores = malloc(count * sizeof(float));
  context.workspace = malloc(context.workspace_bytes);
  DLTensor out = tensor(scores, shape.ndim, shape.shape);
  check(mylib_classify_out(&context, &hidden, &w, &b, &out));

  for (int64_t i = 0; i < count; i++) printf("%.4f%c", scores[i], i + 1 < count ? ' ' : '\n');
  free(context.workspace);
  free(scores);
  return 0;
}
