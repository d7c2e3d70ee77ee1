// Runs the schedule of a microcontroller's chain of layers.
#pragma once
#include "space.h"

namespace opsmith {

// `count` is a multiple of 16.
static inline __attribute__((always_inline)) void fill_padding(char* to, int count, i8 byte) {
  typedef i8 Chunk __attribute__((vector_size(16), aligned(1)));
  for (char* end = to + count; to != end; to += sizeof(Chunk)) *(Chunk*)to = Chunk{} + byte;
}

// The operands are the constants, the inputs, the result and the scratch. Their dimensions are the
// channels, the pixels, the lines and the images.
static __attribute__((noinline)) int run_chain(const Chain& chain, const Space& space) {
  constexpr int kAreas = 1 << Chain::kAreaBits;
  const int output = space.operands - 2;
  struct {
    char* start;
    int unit;
  } areas[kAreas];
  areas[Chain::kScratch] = {space.data[output + 1], chain.unit};
  areas[Chain::kConstants] = {space.data[0], chain.unit};
  Chain::Call call;
  for (int image = 0; image < int(space.shape[3]); image++) {
    for (int k = 1; k <= output; k++)
      areas[k == output ? Chain::kOutput : Chain::kInputs + k - 1] = {
          space.data[k] + image * int(space.strides[3][k]), int(space.strides[2][k])};
    for (const u16* at = (const u16*)(space.data[0] + chain.schedule); *at;) {
      const Chain::Stage& stage = *(call.stage = chain.stages + *at++ - 1);
      char** line = call.lines;
      for (const u16* end = at + stage.lines; at != end; at++)
        *line++ = areas[*at % kAreas].start + *at / kAreas * areas[*at % kAreas].unit;
      call.constants = space.data[0] + stage.constants;
      if (stage.source >= 0) {
        call.channel_stride = space.strides[0][1 + stage.source];
        call.pixel_stride = space.strides[1][1 + stage.source];
      }
      stage.run(call);
      fill_padding(call.lines[0] - stage.before, stage.before, stage.fill);
      fill_padding(call.lines[0] + stage.size, stage.after, stage.fill);
    }
  }
  return 0;
}

}  // namespace opsmith
