// The driver of a sparse product. The operand is (planes, rows, columns, inner), and a matrix acts
// on the rows, on the columns, or on both.
//
//   sort each matrix's entries by their targets, into CSR form
//   for each row of the result, in parallel
//     combine the old rows that it reads, into a buffer that stays in cache
//     combine that buffer's columns
#pragma once
#include "space.h"

namespace opsmith {

class SparseProduct {
 public:
  struct Axis {
    i64 size, count, entries;
  };
  struct Axes {
    i64 used;
    Axis each[2];
  };

  // The space is (inner, planes). Its operands are the source, each matrix's tables and the result.
  static int run(const Sparse& kernel, const Axes& axes, const Space& space, Host& host) {
    const i64 inner = space.shape[0], planes = space.shape[1];
    const bool is_wide = inner >= kernel.lanes, has_rows = axes.used == 2 || is_wide,
               has_cols = axes.used == 2 || !is_wide;
    constexpr Axis kUnit{1, 1, 1};
    const Axis rows = has_rows ? axes.each[0] : kUnit,
               cols = has_cols ? axes.each[axes.used - 1] : kUnit;
    const i64 items = planes * rows.count;
    if (items * cols.count * inner == 0) return 0;
    const f64 elements =
        f64(planes) * inner * (rows.entries * cols.size + rows.count * (cols.entries + cols.count));
    const f64 cost = 30.0 * items + 2 * elements / kernel.lanes;
    const int threads = min<i64>(host.threads_for(cost), items);

    // A schedule of permutations pays if several rows use it, and most taps fill several lanes.
    const bool permutes = has_cols && !is_wide && items >= 4;
    const i64 vectors = ceil_div(cols.count * inner, kernel.lanes),
              capacity = permutes * (4 * cols.entries * inner / kernel.lanes + 2 * vectors + 64),
              vector_bytes = kernel.lanes * kernel.lane_size;
    const bool buffers = axes.used == 2 || (has_cols && cols.size * inner < 2 * kernel.lanes);
    const i64 buffer_bytes =
        buffers * aligned(cols.size * inner * kernel.lane_size + 2 * vector_bytes);
    const i64 most_segments =
        kernel.copies && has_cols ? cols.count * inner / (2 * kernel.lanes) : 0;
    ScratchLayout layout;
    const i64 segments = layout.add((min(most_segments, cols.count) + 1) * sizeof(Sparse::Segment));
    const i64 of_rows = layout.add(csr_bytes(rows)), of_cols = layout.add(csr_bytes(cols)),
              schedule = layout.add(permutes * (capacity * (2 * vector_bytes + 8) + 8 * vectors)),
              buffer = layout.add(threads * 2 * buffer_bytes);
    char* const memory = host.scratch(host, layout.bytes);
    if (!memory) return kNoMemory;

    const int tables = (space.operands - 2) / axes.used;
    auto matrix = [&](bool is_used, const Axis& axis, i64 offset, int first) {
      return sorted(kernel, axis, is_used ? space.data + first : nullptr, tables, memory + offset);
    };
    SparseProduct self{
        kernel,
        host,
        memory + buffer,
        {.source = space.data[0],
         .source_end = space.data[0] + planes * rows.size * cols.size * inner * kernel.source_size,
         .result = space.data[space.operands - 1],
         .rows = matrix(has_rows, rows, of_rows, 1),
         .cols = matrix(has_cols, cols, of_cols, space.operands - 1 - tables),
         .inner = inner,
         .has_one_axis = axes.used == 1,
         .buffer_bytes = buffer_bytes,
         .capacity = capacity}};
    if (!has_cols) self.args.cols.entries = nullptr;
    if (cut_into_segments(self.args.cols, inner, (Sparse::Segment*)(memory + segments),
                          most_segments))
      self.args.segments = (Sparse::Segment*)(memory + segments);
    else if (kernel.pools && inner == 1 && has_long_windows(self.args.cols, kernel.lanes))
      self.args.has_windows = true;
    else if (permutes && kernel.plan(self.args.cols, inner, memory + schedule, capacity))
      self.args.schedule = memory + schedule;
    return host.run(work, &self, items, cost, threads);
  }

  const Sparse& kernel;
  Host& host;
  char* buffers;
  Sparse::Args args;

 private:
  static i64 csr_bytes(const Axis& axis) {
    return axis.entries * sizeof(Sparse::Entry) + (axis.count + 2) * sizeof(i64);
  }

  // A counting sort, which keeps each target's entries in their order. With no tables, it gives the
  // identity.
  static Sparse::Matrix sorted(const Sparse& kernel, const Axis& axis, char* const* tables,
                               int count, char* memory) {
    auto* const entries = (Sparse::Entry*)memory;
    i64* const starts = (i64*)(entries + axis.entries);
    auto read = [&](int table, i64 k) {
      u64 index = 0;
      if (tables) __builtin_memcpy(&index, tables[table] + k * sizeof index, sizeof index);
      return index;
    };
    auto is_kept = [&](i64 k) {
      return read(0, k) < u64(axis.count) && read(1, k) < u64(axis.size);
    };
    auto place = [&](i64 k, i64 at) {
      Sparse::Entry& entry = entries[at];
      entry.source = read(1, k);
      if (!tables || count < 3)
        kernel.lane_size == 8 ? entry.weight.wide = 1 : entry.weight.single = 1;
      else if (kernel.lane_size == 8) __builtin_memcpy(&entry.weight, tables[2] + 8 * k, 8);
      else __builtin_memcpy(&entry.weight, tables[2] + 4 * k, 4);
    };
    // Most are in order as they come.
    i64 k = 0, placed = 0, begun = 0;
    for (; k < axis.entries; k++) {
      if (!is_kept(k)) continue;
      if (i64(read(0, k)) < begun - 1) break;
      while (begun <= i64(read(0, k))) starts[begun++] = placed;
      place(k, placed++);
    }
    if (k == axis.entries) {
      while (begun <= axis.count) starts[begun++] = placed;
    } else {
      __builtin_memset(starts, 0, (axis.count + 2) * sizeof(i64));
      for (k = 0; k < axis.entries; k++)
        if (is_kept(k)) starts[read(0, k) + 2]++;
      for (i64 target = 2; target <= axis.count; target++) starts[target] += starts[target - 1];
      for (k = 0; k < axis.entries; k++)
        if (is_kept(k)) place(k, starts[read(0, k) + 1]++);
    }
    return {.size = axis.size, .count = axis.count, .starts = starts, .entries = entries};
  }

  // Whether each target reads adjacent positions, and those start too far apart to share a tap.
  static bool has_long_windows(const Sparse::Matrix& m, i64 lanes) {
    if (!m.entries || min(m.starts[m.count], m.size) < m.count * max<i64>(lanes, 8)) return false;
    for (i64 j = 0; j < m.count; j++)
      for (i64 k = m.starts[j] + 1; k < m.starts[j + 1]; k++)
        if (m.entries[k].source != m.entries[k - 1].source + 1) return false;
    return true;
  }

  // Returns false if there would be more than `most`.
  static bool cut_into_segments(const Sparse::Matrix& m, i64 inner, Sparse::Segment* segments,
                                i64 most) {
    i64 count = 0;
    for (i64 j = 0, next = -2; j < m.count; j++) {
      if (count >= most) return false;
      const i64 source = m.starts[j] < m.starts[j + 1] ? m.entries[m.starts[j]].source * inner : -1;
      if (source != next) segments[count++] = {source, 0};
      segments[count - 1].length += inner;
      next = source < 0 ? -1 : source + inner;
    }
    segments[count] = {};
    return true;
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const SparseProduct& self = *(const SparseProduct*)context;
    const i64 piece = 1 + (1 << 20) / (self.args.cols.count * self.args.inner);
    for (; begin < end; begin += piece) {
      if (self.host.is_stopped()) return kStopped;
      self.kernel.run(self.args, begin, min(end, begin + piece),
                      self.buffers + thread * 2 * self.args.buffer_bytes);
    }
    return 0;
  }
};

}  // namespace opsmith
