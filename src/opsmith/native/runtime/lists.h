// The lists, dicts and sets of a procedure. Each function is a `RuntimeCall`: it takes the frame,
// its results and then its operands, and gives a status. frontend/staging/heap.py lays items out.
#pragma once
#include "procedure.h"
#include "tables.h"

namespace opsmith {

using ListPart = Part<1>;

OPS_INLINE List& list_of(const ListPart& part) { return *(List*)part.address; }

static __attribute__((noinline)) int list_new(Frame* frame, ListPart& made) {
  Block* const block = frame->allocate_zeros(sizeof(List));
  if (!block) return kNoMemory;
  block->bytes = kIsList;
  made = {block, (i64)block->data};
  return 0;
}

// One field of each item. It lasts until the list next changes its size.
OPS_INLINE int list_column(Frame*, Part<1>& column, ListPart list, i64 offset) {
  column = {nullptr, (i64)list_of(list).items + offset, {list_of(list).size}};
  return 0;
}

static __attribute__((noinline)) int list_reserve(Frame* frame, List& list, i64 size) {
  if (size > (i64(1) << 56) / list.item_bytes) return kNoMemory;
  Block* const block = frame->allocate(larger(larger(size, 2 * list.size), 8) * list.item_bytes);
  if (!block) return kNoMemory;
  if (list.size) __builtin_memcpy(block->data, list.items, list.size * list.item_bytes);
  replace(frame, list.storage, block);
  list.items = block->data;
  return 0;
}

OPS_INLINE void item_release(Frame* frame, char* item, i64 references) {
  for (i64 k = 0; k < references; k++) replace(frame, ((Block**)item)[k], nullptr);
}

// Puts `added` items that are not set yet in the place of `removed` ones.
OPS_INLINE int list_splice(Frame* frame, ListPart part, i64 bytes, i64 references, i64 at,
                           i64 removed, i64 added) {
  List& list = list_of(part);
  const i64 size = list.size - removed + added, rest = list.size - at - removed;
  if (added && OPS_UNLIKELY(!list.storage || size > i64(u64(list.storage->bytes) / bytes))) {
    list.item_bytes = bytes, list.references = references;
    if (const int status = list_reserve(frame, list, size)) return status;
  }
  char* const first = list.items + at * bytes;
  for (i64 k = 0; k < removed && references; k++)
    item_release(frame, first + k * bytes, references);
  if (rest) __builtin_memmove(first + added * bytes, first + removed * bytes, rest * bytes);
  if (references && added) __builtin_memset(first, 0, added * bytes);
  list.size = size;
  return 0;
}

// An array in an item is its block, among the item's references, and then at `offset` its address,
// its shape and its strides.
template <int Rank>
OPS_INLINE int list_hold(Frame* frame, ListPart part, i64 at, i64 reference, i64 offset,
                         Part<Rank> array) {
  char* const item = list_of(part).items + at * list_of(part).item_bytes;
  replace(frame, ((Block**)item)[reference], shared(array.block));
  put((i64)item + offset, array.address);
  for (int d = 0; d < Rank; d++) {
    put((i64)item + offset + 8 * (1 + d), array.shape[d]);
    put((i64)item + offset + 8 * (1 + Rank + d), array.strides[d]);
  }
  return 0;
}

template <int Rank>
OPS_INLINE int list_fetch(Frame*, Part<Rank>& array, ListPart part, i64 at, i64 reference,
                          i64 offset) {
  char* const item = list_of(part).items + at * list_of(part).item_bytes;
  array.block = shared(((Block**)item)[reference]);
  array.address = get<i64>((i64)item + offset);
  for (int d = 0; d < Rank; d++) {
    array.shape[d] = get<i64>((i64)item + offset + 8 * (1 + d));
    array.strides[d] = get<i64>((i64)item + offset + 8 * (1 + Rank + d));
  }
  return 0;
}

// A dict or a set is a list of its entries, in the order of their insertion, with an open-addressed
// table of their positions. An entry's last word is its hash, or 0 once it is removed.

OPS_INLINE u64 mixed(u64 hash) {
  hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
  return (hash ^ hash >> 29) | u64(1) << 63;
}

OPS_INLINE i64 hash_address(const List& list, i64 entry) {
  return (i64)list.items + (entry + 1) * list.item_bytes - 8;
}

OPS_INLINE i64 slot_address(const List& list, u64 slot) {
  return (i64)list.table->data + 8 * (slot & list.mask);
}

OPS_INLINE void table_enter(List& list, i64 entry) {
  u64 slot = get<u64>(hash_address(list, entry));
  while (get<i64>(slot_address(list, slot)) >= 0) slot++;
  put(slot_address(list, slot), entry);
}

// Drops the entries that were removed, and leaves room for as many again as are left.
static __attribute__((noinline)) int table_rebuild(Frame* frame, List& list) {
  i64 slots = 16, size = 0;
  while (slots < 4 * (list.size - list.removed)) slots *= 2;
  Block* const table = frame->allocate(8 * slots);
  if (!table) return kNoMemory;
  replace(frame, list.table, table);
  __builtin_memset(table->data, -1, 8 * slots);
  list.mask = slots - 1;
  for (i64 k = 0, bytes = list.item_bytes; k < list.size; k++) {
    if (!get<u64>(hash_address(list, k))) continue;
    if (size != k) __builtin_memcpy(list.items + size * bytes, list.items + k * bytes, bytes);
    table_enter(list, size++);
  }
  list.size = size, list.removed = 0;
  return 0;
}

OPS_INLINE int table_compact(Frame* frame, ListPart part) {
  return list_of(part).removed ? table_rebuild(frame, list_of(part)) : 0;
}

OPS_INLINE int table_removed(Frame*, i64& count, ListPart part) {
  count = list_of(part).removed;
  return 0;
}

// The next entry with this hash, after `skipped` slots, or -1. `probed` is where to go on from.
OPS_INLINE int table_probe(Frame*, i64& entry, i64& probed, ListPart part, u64 hash, i64 skipped) {
  const List& list = list_of(part);
  hash = mixed(hash), probed = skipped, entry = -1;
  if (!list.table) return 0;
  do entry = get<i64>(slot_address(list, hash + probed++));
  while (entry >= 0 && get<u64>(hash_address(list, entry)) != hash);
  return 0;
}

OPS_INLINE int table_add(Frame* frame, i64& entry, ListPart part, i64 bytes, i64 references,
                         u64 hash) {
  List& list = list_of(part);
  if (OPS_UNLIKELY(2 * list.size >= list.mask))
    if (const int status = table_rebuild(frame, list)) return status;
  entry = list.size;
  if (const int status = list_splice(frame, part, bytes, references, entry, 0, 1)) return status;
  put(hash_address(list, entry), mixed(hash));
  table_enter(list, entry);
  return 0;
}

OPS_INLINE int table_remove(Frame* frame, ListPart part, i64 entry) {
  List& list = list_of(part);
  item_release(frame, list.items + entry * list.item_bytes, list.references);
  put(hash_address(list, entry), u64(0));
  list.removed++;
  return 0;
}

OPS_INLINE int table_clear(Frame* frame, ListPart part) {
  List& list = list_of(part);
  replace(frame, list.table, nullptr);
  list.mask = list.removed = 0;
  return list_splice(frame, part, list.item_bytes, list.references, 0, list.size, 0);
}

}  // namespace opsmith
