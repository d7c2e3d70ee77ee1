/* Drives the C API of the library in test_build.py. Prints "ok" if every check holds. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "t.h"

#define CHECK(x) \
  if (!(x)) return printf("line %d: %s\n", __LINE__, t_last_error()), 1
#define FAILS(call, status, words) CHECK((call) == status && strstr(t_last_error(), words))

static DLTensor filled(int ndim, int64_t* shape, int seed) {
  int64_t count = 1;
  for (int d = 0; d < ndim; d++) count *= shape[d];
  float* data = malloc(count * sizeof(float));
  for (int64_t i = 0; i < count; i++) data[i] = (i * 7 + seed) % 23 / 8.0f - 1.5f;
  return (DLTensor){data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, NULL, 0};
}

static float at(DLTensor t, int64_t i) { return ((float*)t.data)[i]; }
static int near(double got, double wanted) {
  return fabs(got - wanted) <= 2e-5 * (1 + fabs(wanted));
}

static void backwards(void* calls, void (*task)(void*, int), void* argument, int count) {
  ++*(int*)calls;
  while (count--) task(argument, count);
}

static int elementwise(int64_t n, t_context* context) {
  DLTensor x = filled(1, &n, 0), gate = filled(1, &n, 5), out = filled(1, &n, 0);
  CHECK(t_swiglu_out(context, &x, &gate, 0.5, &out) == T_OK);
  for (int64_t i = 0; i < n; i++)
    CHECK(near(at(out, i), at(x, i) * at(gate, i) / (1 + exp(-0.5 * at(gate, i)))));
  free(x.data);
  free(gate.data);
  free(out.data);
  return 0;
}

static int dense(int64_t rows, int64_t depth, int64_t cols) {
  int64_t x_shape[] = {rows, depth}, w_shape[] = {depth, cols};
  DLTensor x = filled(2, x_shape, 1), w = filled(2, w_shape, 2);
  t_context context = {0};
  t_shape shape;
  CHECK(t_dense_infer(&context, &x, &w, &shape, &context.workspace_bytes) == T_OK);
  CHECK(shape.ndim == 2 && shape.shape[0] == rows && shape.shape[1] == cols &&
        shape.dtype.bits == 32);
  DLTensor out = filled(2, shape.shape, 0);
  context.workspace = malloc(context.workspace_bytes);
  CHECK(t_dense_out(&context, &x, &w, &out) == T_OK);
  for (int64_t i = 0; i < rows; i++) {
    double sums[200], total = 0;
    for (int64_t j = 0; j < cols; j++) {
      sums[j] = 0;
      for (int64_t k = 0; k < depth; k++) sums[j] += at(x, i * depth + k) * at(w, k * cols + j);
      total += sums[j] = exp(tanh(sums[j]));
    }
    for (int64_t j = 0; j < cols; j++) CHECK(near(at(out, i * cols + j), sums[j] / total));
  }
  context.workspace_bytes = 3;
  FAILS(t_dense_out(&context, &x, &w, &out), T_NO_MEMORY, "workspace has 3 bytes");
  w_shape[0]++;
  FAILS(t_dense_out(NULL, &x, &w, &out), T_BAD_SHAPE, "do not fit");
  free(context.workspace);
  free(x.data);
  free(w.data);
  free(out.data);
  return 0;
}

int main(void) {
  int calls = 0;
  t_context pooled = {.threads = 3, .parallel_for = backwards, .pool = &calls};
  for (int64_t n = 0; n < 70; n++) CHECK(!elementwise(n, NULL));
  CHECK(!elementwise(100003, NULL) && !elementwise(100003, &pooled) && calls == 1);
  CHECK(!dense(1, 1, 1) && !dense(7, 33, 19) && !dense(50, 300, 131) && !dense(2, 70, 3));

  int64_t five = 5, four = 4, back = -1, huge[] = {1ll << 40, 1ll << 40};
  DLTensor x = filled(1, &five, 0), copy = filled(1, &five, 0), out = filled(1, &five, 0),
           other = x;
  other.strides = &back;
  other.byte_offset = 16;
  CHECK(t_swiglu_out(NULL, &other, &copy, 1, &out) == T_OK &&
        t_swiglu_out(NULL, &other, &copy, 1, &x) == T_OK);
  CHECK(!memcmp(x.data, out.data, 20));

  const t_operator* op = t_find("opsmith::swiglu");
  t_argument arguments[] = {
      {T_TENSOR, &x, 0, 0}, {T_TENSOR, &x, 0, 0}, {T_FLOAT, NULL, 0, 0}, {T_TENSOR, &out, 0, 0}};
  CHECK(op && op == t_find("swiglu") && !t_find("swiglu_") && !t_find(NULL) &&
        t_abi_version() == 1);
  CHECK(op->call(NULL, arguments, 4) == T_OK && near(at(out, 1), at(x, 1) * at(x, 1) / 2));
  FAILS(op->call(NULL, arguments, 3), T_BAD_ARGUMENT, "takes 4 arguments");
  FAILS(t_swiglu_out(NULL, NULL, &x, 1, &out), T_BAD_ARGUMENT, "x is null");
  FAILS(t_swiglu_out(NULL, &x, &x, 1, NULL), T_BAD_ARGUMENT, "out is null");
  other = x;
  other.dtype.bits = 64;
  FAILS(t_swiglu_out(NULL, &other, &x, 1, &out), T_NOT_BUILT, "float64");
  other = x;
  other.shape = &four;
  FAILS(t_swiglu_out(NULL, &other, &x, 1, &out), T_BAD_SHAPE, "broadcast");
  FAILS(t_swiglu_out(NULL, &x, &x, 1, &other), T_BAD_SHAPE, "must have shape [5]");
  other.ndim = 2;
  other.shape = huge;
  FAILS(t_swiglu_out(NULL, &other, &x, 1, &out), T_BAD_ARGUMENT, "too large");
  other = x;
  other.data = NULL;
  FAILS(t_swiglu_out(NULL, &other, &x, 1, &out), T_BAD_ARGUMENT, "null data");
  free(x.data);
  free(copy.data);
  free(out.data);
  puts("ok");
  return 0;
}
