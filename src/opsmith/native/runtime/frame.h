// The contract between a generated procedure and the runtime that calls it.
#pragma once
#include "abi.h"

namespace opsmith {

// Memory that lasts while something refers to it.
struct Block {
  i64 references, bytes;
  char* data;
  void* operand;  // what owns the memory, such as one of Python's arrays, if the block does not
};

constexpr i64 kNotReused = -1;  // a block's `bytes`, if it serves only the array that it was for
constexpr i64 kIsList = -2;     // likewise, if its data is a `List`

// A list, a dict or a set that a procedure changes as it runs. runtime/lists.h works on it.
struct __attribute__((may_alias)) List {
  i64 size, item_bytes;
  i64 references;  // how many blocks each item refers to, in its first words
  char* items;
  Block* storage;  // of the items
  // For a dict or a set.
  Block* table;
  i64 mask, removed;
};

// One thread's part in a call. A function that gives an int gives a status.
struct Frame {
  const i64* words;  // each operand's address, shape and strides
  Block* operands;
  const void* const* table;  // units and constants
  int threads;

  Block* (*allocate)(i64 bytes);
  Block* (*allocate_zeros)(i64 bytes);
  void (*release)(Block*);
  // Runs a kernel through its driver. `Step::read` of runtime/program.h decodes the words.
  int (*step)(Frame*, const i64* words);
  // Fills a place in the table that was left empty, since most calls do not need its kernel.
  int (*load)(Frame*, int index);
  // Hands arrays to the caller: their count, and each one's block, address, dtype, rank, shape and
  // strides. A scalar has no block. Each result is a block, its shape and its strides. A return
  // has no `results`.
  int (*call)(Frame*, int index, const i64* words, i64* results);
  using Chunk = int (*)(const void* context, Frame*, i64 index);
  int (*spread)(Frame*, Chunk, const void* context, i64 chunks, f64 cost);
  int (*poll)(Frame*);
};

using Procedure = int (*)(Frame*);

}  // namespace opsmith
