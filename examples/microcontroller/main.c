/* Runs the model on one picture, and prints each class's chance in millionths. */
#include "picture.h"
#include "tiny.h"

void print(const char* text);
void print_number(uint32_t number);

static char workspace[TINY_FORWARD_WORKSPACE_BYTES];

int main(void) {
  float chances[10];
  int64_t picture_shape[] = {1, 1, 28, 28}, chances_shape[] = {1, 10};
  const DLDataType type = {kDLFloat, 32, 1};
  DLTensor input = {(void*)picture, {kDLCPU, 0}, 4, type, picture_shape};
  DLTensor output = {chances, {kDLCPU, 0}, 2, type, chances_shape};
  tiny_context context = {workspace, sizeof workspace};
  if (tiny_forward_out(&context, &input, &output)) {
    print(tiny_last_error());
    return 1;
  }
  print("board:");
  for (int i = 0; i < 10; i++) {
    print(" ");
    print_number(chances[i] * 1e6f);
  }
  print("\n");
  return 0;
}
