// A CUDA kernel, as backends/cuda/units.py describes it in lists of words.
#pragma once
#include "driver.h"

namespace opsmith {

// The code for one variant.
struct DeviceCode {
  DeviceCode* next;
  const char *image, *name, *variant;
  i64 variant_bytes;                                // it serves every variant that starts so
  i64 oldest, newest;                               // of the architectures that it runs on
  i64 cuda_major;                                   // that the driver must have
  i64 threads, shared_bytes, tile_rows, tile_cols;  // of a Triton kernel
  Driver::Handle handle;
  u64 prepared;  // a bit for each device
};

struct TritonTile {
  i64 rows, cols, speed;  // only ratios of speeds count; 0 ends the list
};

struct HopperTile {
  i64 rows, cols;  // of a whole cluster; 0 ends the list
  i64 speed, blocks;
  i64 sharers;  // consumers that split a block's tile
};

struct DeviceKernel {
  DeviceCode* codes;      // the first that fits is used
  const i64* sizes;       // of each operand's element: 0 on the host, and negative for an output
  const Kernel* prelude;  // computes `values` numbers from the operands on the host
  i64 values;
  i64 checks;  // whether the device makes any

  // CUDA C++
  i64 width, steps;  // the most elements in a pack, and packs in a round
  i64 folds, scans;
  i64 stages;      // a bit for each that goes over the chunks, below one that marks their end
  i64 kept_bytes;  // of one element of each input that several sweeps read

  // Triton
  const i64* unit_axes;  // for each operand, a bit for each dimension that may be contiguous
  const i64* tiles;      // the words of each
  i64 accumulator_size;

  // Hopper
  const i64* hopper_tiles;  // the words of each
  i64 hopper_attends;       // 1 if it can, and 2 if that is causal

  HopperTile hopper_tile(int k) const {
    const i64* own = hopper_tiles + 5 * k;
    return {own[0], own[1], own[2], own[3], own[4]};
  }
  TritonTile tile(int k) const { return {tiles[3 * k], tiles[3 * k + 1], tiles[3 * k + 2]}; }
  i64 size_of(int operand) const { return sizes[operand] < 0 ? -sizes[operand] : sizes[operand]; }
};

}  // namespace opsmith
