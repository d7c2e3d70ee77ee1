// The convolution driver. The image is channels-last, and the weights are micro-panels.
//
// By default it is a GEMM by implicit im2col: M is the windows, N a group's output channels, and K
// the taps times its input channels.
//
//   for each task, in parallel: a group, MC windows and NC output channels
//     for each KC of K
//       for each strip of the MC windows
//         pack the strip's part of the im2col matrix into L1, unless the convolution is 1x1
//         run the GEMM microkernels, and after the last KC the epilogue
//
// The other algorithms are `run_by_lines`, `run_depthwise`, `run_planar` and `run_winograd`.
#pragma once
#include "planes.h"
#include "strips.h"

// A built library leaves out Winograd's method, unless some convolution uses it.
#ifndef OPSMITH_WINOGRAD
#define OPSMITH_WINOGRAD 1
#endif

namespace opsmith {

// After K and N, its Space has the result's spatial axes, last first, and then the images.
class Convolve : Strips {
 public:
  // One of `direct` and `winograd` may be given. With `winograd`, the weights come transformed.
  struct Units {
    const Matmul& kernel;
    const Gemm& gemm;
    const DirectConv* direct;
    const Winograd* winograd;
  };

  struct Sizes : Geometry {
    i64 fill;  // the byte that padding holds, which is a quantised image's zero point
  };

  static int run(const Units& units, const Sizes& geometry, Space& space, Host& host) {
    if (space.count(kN, space.rank) == 0) return 0;
    while (space.rank < kM + kAxes + 1) space.insert_unit(space.rank - 1);
    i64 phases[kAxes], phase[kAxes], out_sizes[kAxes], count = 1;
    for (int d = 0; d < kAxes; d++) {
      out_sizes[d] = space.shape[kM + kLast - d];
      count *= phases[d] = geometry.transposed ? min(geometry.axes[d].stride, out_sizes[d]) : 1;
    }
    // A dry run refuses all scratch to learn its size, so the other phases must still ask.
    int failure = 0;
    for (i64 index = 0; index < count && (!failure || failure == kNoMemory); index++) {
      for (i64 d = 0, rest = index; d < kAxes; rest /= phases[d++]) phase[d] = rest % phases[d];
      const i64 size = units.direct ? units.direct->image_size : units.gemm.a_element();
      Im2col im2col(geometry, space.data[kA], size, out_sizes, phase);
      im2col.fill = geometry.fill;
      Space phase_space;
      phase_space.assign(space);
      for (int d = 0; d < kAxes && geometry.transposed; d++)
        phase_space.slice(kM + kLast - d, phase[d], geometry.axes[d].stride,
                          im2col.axes[d].windows);
      if (int status = Convolve(units, im2col, phase_space, host).run()) failure = status;
    }
    return failure;
  }

 private:
  static constexpr int kAxes = Geometry::kAxes, kLast = Geometry::kLast;
  static constexpr i64 kTile = Winograd::kOut, kPoints = Winograd::kIn * Winograd::kIn;

  Convolve(const Units& units, const Im2col& im2col, Space& space, Host& host)
      : Strips(units.kernel, units.gemm, space),
        direct_(units.direct),
        winograd_(units.winograd),
        im2col_(im2col),
        host_(host),
        m_(space.count(kM, space.rank)) {
    const Geometry& whole = im2col.whole;
    const bool one_channel_groups = im2col.inputs == 1 && whole.groups == space.shape[kN];
    depthwise_ = one_channel_groups && direct_;
    groups_ = depthwise_ ? 1 : whole.groups;
    outputs_ = space.shape[kN] / groups_;
    // With few channels, weights that are packed here hold only this phase's taps, so K is one run.
    const bool fills_lanes = im2col.inputs % gemm_.group == 0;
    skips_taps_ = im2col.skips_taps &&
                  (kernel_.b == kPrepacked || depthwise_ || (im2col.inputs >= 32 && fills_lanes));
    in_place_ = im2col.is_pointwise && fills_lanes;
    compacts_ = im2col.skips_taps && !skips_taps_;
    panel_bytes_ = gemm_.steps(packed_k()) * kPackedBytes;
    panels_ = ceil_div(outputs_ * gemm_.acc_size, kPackedBytes);
    planar_ =
        suits_planar() && planes_.plan(im2col, depthwise_ ? outputs_ : im2col.inputs, gemm_.lanes);
    cost_ = (f64)m_ * space.shape[kN] *
            ((depthwise_ || planar_ ? 1.0
              : is_winograd()       ? 0.2
                                    : 0.5) *
                 gemm_.steps(im2col.gemm_k()) / gemm_.lanes +
             element_cost(kernel_.epilogue));
    threads_ = host.threads_for(cost_);
    m_shares_ = threads_;
    const i64 last = space.operands - 1, images = space.shape[space.rank - 1];
    stays_cached_ = (f64)images * im2col.pitches[0] + (f64)m_ * space.shape[kN] * arg(last).size <=
                    (f64)threads_ * l2_cache_bytes() * 1;
    space.merge(kM, space.rank);
    if (space.rank == kM) space.insert_unit(kM);
    by_lines_ = !is_winograd() && !depthwise_ && !planar_ && fills_lanes && suits_lines();
    is_winograd()             ? plan_winograd()
    : planar_                 ? plan_planar()
    : depthwise_ || by_lines_ ? plan_lines()
                              : plan_im2col();
    m_blocks_ = ceil_div(m_, mc_ * m_shares_);
    n_blocks_ = ceil_div(outputs_, task_cols_);
  }

  // The size of equal blocks that are at most about `most`, and a multiple of `unit`.
  static i64 block_size(i64 total, i64 most, i64 unit, i64 count_unit = 1) {
    const i64 count = ceil_div(ceil_div(total, most), count_unit) * count_unit;
    return max<i64>(ceil_div(ceil_div(total, max<i64>(count, 1)), unit), 1) * unit;
  }
  i64 packed_k() const {
    return compacts_ ? im2col_.gemm_k()
                     : (is_winograd() ? kPoints : im2col_.whole.taps()) * im2col_.inputs;
  }
  i64 panel_cols() const { return kPackedBytes / gemm_.acc_size; }
  i64 col_unit() const { return max<i64>(gemm_.nr, panel_cols()); }
  i64 whole_panels(i64 cols) const { return ceil_div(cols, panel_cols()) * panel_cols(); }

  void plan_im2col() {
    const i64 depth = im2col_.gemm_k(), size = im2col_.size, group = gemm_.group;
    kc_ = block_size(skips_taps_ ? im2col_.inputs : depth, kAccumulateK * group, 16 * group);
    // Weights that many rows use stay in the cache. Otherwise they stream through it once.
    const i64 fit = kL2Bytes / max<i64>(depth * size, 1);
    streams_weights_ = m_ <= 256 || fit < min<i64>(outputs_, 128);
    // Threads split M if they can: each then reads the rows that it wrote in the layer before.
    const bool splits_n = outputs_ >= threads_ * col_unit() && groups_ == 1 &&
                          depth * outputs_ > 4 * m_ * (im2col_.inputs + outputs_);
    m_shares_ = splits_n ? 1 : threads_;
    task_cols_ = block_size(outputs_, streams_weights_ ? 256 : min<i64>(fit, 512), col_unit(),
                            threads_ / m_shares_);
    nc_ = whole_panels(task_cols_ = min(task_cols_, outputs_));
    strip_ = nc_ <= 64 && in_place_ ? 48 : nc_ <= 128 && kc_ <= 192 * group ? 24 : 12;
    // With a short K, a strip's bookkeeping would take as long as its products.
    if (depth * size <= 256) strip_ = max(strip_, kL1Bytes / (nc_ * gemm_.acc_size) / 12 * 12);
    mc_ = streams_weights_ ? block_size(m_, 256, Gemm::kMR, m_shares_) : strip_;
    input_ = layout_.add(strip_ * (kc_ * size + Im2col::kOverrun));
    plan_strips(blocks_k() ? mc_ + strip_ : 2 * strip_, 2 * strip_);
  }

  bool blocks_k() const { return skips_taps_ || im2col_.gemm_k() > kc_; }

  // For depthwise and convolution by lines. A task is whole lines of windows, or a part of one.
  void plan_lines() {
    nc_ = whole_panels(task_cols_ = min(block_size(outputs_, 256, panel_cols()), outputs_));
    const i64 fit = by_lines_ ? 48 : kL1Bytes / (nc_ * gemm_.acc_size),
              line = im2col_.axes[kLast].windows;
    strip_ = mc_ = line <= fit ? fit / line * line
                               : block_size(line, fit, by_lines_ ? 1 : DepthwiseArgs::kWindows);
    input_ = layout_.add(by_lines_ ? im2col_.span(strip_) * im2col_.inputs * im2col_.size
                                   : im2col_.whole.taps() * sizeof(DepthwiseArgs::Tap));
    plan_strips(strip_, strip_);
  }

  bool suits_lines() const {
    const Im2col& x = im2col_;
    if (x.is_pointwise || x.fill || compacts_ || x.span(1) > 16) return false;
    // Each line reads all the weights, and each call of the microkernel loads its accumulators.
    const bool are_cached = x.gemm_k() * min<i64>(outputs_, 256) * x.size <= 640 << 10;
    return are_cached && x.axes[kLast].windows >= 8 &&
           (gemm_.steps(x.inputs) >= 16 || outputs_ <= 16);
  }

  // If N cannot fill a vector, or K is so small that transposing the result would cost the most.
  bool suits_planar() const {
    const int last = space_.operands - 1;
    if (!direct_ || !direct_->planar || is_winograd() || im2col_.gemm_k() == 0) return false;
    if (depthwise_) return 2 * outputs_ < panel_cols();
    return (outputs_ < panel_cols() && !im2col_.is_pointwise) ||
           (im2col_.gemm_k() <= DirectConv::kSmallK && step(kM, last) == arg(last).size);
  }

  // Here M counts patches of an image, each of which is copied into planes.
  void plan_planar() {
    m_ = m_ / im2col_.axes[1].windows / im2col_.axes[2].windows * patches(1) * patches(2);
    along_ = kM;
    mc_ = 1;
    task_cols_ = outputs_;
    nc_ = whole_panels(planes_.lines * planes_.width + gemm_.lanes);
    input_ = layout_.add(planes_.bytes);
    offsets_ = layout_.add(im2col_.gemm_k() * sizeof(i64));
    strip_ = min(outputs_, panel_cols());
    plan_strips(strip_, strip_);
  }
  i64 patches(int d) const {
    return ceil_div(im2col_.axes[d].windows, d == 1 ? planes_.lines : planes_.width);
  }

  bool is_winograd() const { return OPSMITH_WINOGRAD && winograd_; }

  // Here M counts Winograd's tiles.
  void plan_winograd() {
    const i64 inputs = im2col_.inputs;
    m_ = m_ / im2col_.windows() * tiles(1) * tiles(2);
    const bool splits_n = m_ < 24 * threads_;
    m_shares_ = splits_n ? 1 : threads_;
    mc_ = block_size(m_, inputs <= 64 ? 18 : 36, 1, m_shares_);
    task_cols_ = splits_n ? block_size(outputs_, outputs_, col_unit(), threads_) : outputs_;
    nc_ = whole_panels(min<i64>(outputs_, 64));
    kc_ = block_size(inputs, kAccumulateK, 16);
    // The 36 matrices must not share cache sets.
    input_step_ = mc_ * inputs * 4 | 64;
    product_step_ = mc_ * nc_ * 4 | 64;
    zeros_ = layout_.add(inputs * 4);
    input_ = layout_.add(kPoints * input_step_);
    products_ = layout_.add(kPoints * product_step_);
    plan_strips(kTile * kTile, kTile);
  }
  i64 tiles(int d) const { return ceil_div(im2col_.axes[d].windows, kTile); }

  int run() {
    const i64 packed = kernel_.b == kPrepacked ? 0 : groups_ * panels_ * panel_bytes_;
    weights_ = host_.scratch(host_, packed + threads_ * layout_.bytes);
    if (!weights_) return kNoMemory;
    memory_ = weights_ + packed;
    if (kernel_.b == kPrepacked) weights_ = space_.data[kB];
    else
      host_.run(pack_weights, this, groups_ * panels_, packed / 8.0,
                host_.threads_for(packed / 8.0));
    return host_.run(work, this, m_blocks_ * n_blocks_ * groups_ * m_shares_, cost_, threads_);
  }

  // Into micro-panels, as passes/pack.py does with constant weights.
  static int pack_weights(const void* context, i64 begin, i64 end, int) {
    const Convolve& self = *(const Convolve*)context;
    const i64 size = self.gemm_.a_element(), pitch = self.space_.shape[kN] * size,
              depth = self.packed_k(), width = self.panel_cols();
    for (i64 panel = begin; panel < end; panel++) {
      const i64 col = panel % self.panels_ * width, cols = min(width, self.outputs_ - col);
      const char* first =
          self.space_.data[kB] + (panel / self.panels_ * self.outputs_ + col) * size;
      auto row = [&](i64 k) {
        return first + (self.compacts_ ? self.im2col_.weight_row(k) : k) * pitch;
      };
      char* to = self.weights_ + panel * self.panel_bytes_;
      for (i64 k = 0; k < depth; k += self.gemm_.group, to += kPackedBytes) {
        if (self.gemm_.group > 1)
          interleave(to, row(k), k + 1 < depth ? row(k + 1) : nullptr, cols);
        else if (cols == width) __builtin_memcpy(to, row(k), kPackedBytes);
        else __builtin_memcpy(__builtin_memset(to, 0, kPackedBytes), row(k), cols * size);
      }
    }
    return 0;
  }

  // Two rows of bfloat16, as one of a micro-panel. Bytes always come prepacked.
  static void interleave(char* to, const char* even, const char* odd, i64 cols) {
    using V = Vec<u16, 8>;
    V rows[2][2] = {};
    auto read = [&](V* row, const char* from) {
      if (cols == 16) __builtin_memcpy(row, from, 32);
      else __builtin_memcpy(row, from, 2 * cols);
    };
    read(rows[0], even);
    if (odd) read(rows[1], odd);
    OPS_EACH (half, 2) {
      store_bits(to + 32 * half, zip<0>(rows[0][half], rows[1][half], Count<8>{}), Full{});
      store_bits(to + 32 * half + 16, zip<4>(rows[0][half], rows[1][half], Count<8>{}), Full{});
    }
  }

  struct Task {
    char* scratch;
    i64 group, row, end_row, col, cols;
  };

  Task task_at(i64 index, int thread) const {
    const i64 in_share = next_digit(index, m_blocks_),
              col = next_digit(index, n_blocks_) * task_cols_;
    const i64 group = next_digit(index, groups_), row = (index * m_blocks_ + in_share) * mc_;
    return {.scratch = memory_ + thread * layout_.bytes,
            .group = group,
            .row = row,
            .end_row = min(row + mc_, m_),
            .col = col,
            .cols = min(task_cols_, outputs_ - col)};
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const Convolve& self = *(const Convolve*)context;
    if (self.planar_)
      self.planes_.list_taps(self.im2col_, (i64*)(self.task_at(0, thread).scratch + self.offsets_));
    for (i64 index = begin; index < end; index++) {
      if (self.host_.is_stopped()) return kStopped;
      const Task t = self.task_at(index, thread);
      if (t.row >= t.end_row) continue;
      if (int status = self.is_winograd() ? self.run_winograd(t)
                       : self.planar_     ? self.run_planar(t)
                       : self.depthwise_  ? self.run_depthwise(t)
                       : self.by_lines_   ? self.run_by_lines(t)
                                          : self.run_im2col(t))
        return status;
    }
    return 0;
  }

  // A window's index in each of the Space's dimensions from kM on.
  struct Position {
    i64 index[kAxes + 1];
  };
  Position position_of(i64 row) const {
    Position position;
    for (int d = kM; d < space_.rank - 1; row /= space_.shape[d++])
      position.index[d - kM] = row % space_.shape[d];
    position.index[space_.rank - 1 - kM] = row;
    return position;
  }

  Grid epilogue_operand(const Task& t, const Position& position, int op) const {
    char* origin = space_.data[op] + (t.group * outputs_ + t.col) * step(kN, op);
    for (int d = kM; d < space_.rank; d++) origin += position.index[d - kM] * step(d, op);
    return {origin, step(kN, op), step(kM, op)};
  }

  // Runs the epilogue, on each run of rows that are evenly spaced in all of its operands.
  int finish(const Task& t, char* acc, i64 row, i64 rows) const {
    const i64 stride = planar_ ? gemm_.acc_size : acc_stride_;
    for (i64 run; rows > 0; row += run, rows -= run, acc += run * stride) {
      const Position position = position_of(row);
      run = min(rows, space_.shape[kM] - position.index[0]);
      auto operand = [&](int op) {
        const Grid grid = epilogue_operand(t, position, op);
        return planar_ ? grid.transposed() : grid;
      };
      if (int status =
              epilogue(t.scratch, acc, planar_ ? t.cols : run, planar_ ? run : t.cols, operand))
        return status;
    }
    return 0;
  }

  char* weights_at(const Task& t, i64 k) const {
    return weights_ + (t.group * panels_ + t.col / panel_cols()) * panel_bytes_ +
           gemm_.steps(k) * kPackedBytes;
  }

  // Prefetches micro-panels [first, end) of the weights, in the block after `depth` rows from `k`.
  // What follows the last block is most likely the next convolution's.
  void add_next_weights(PrefetchList& upcoming, const Task& t, i64 k, i64 depth, i64 first,
                        i64 end) const {
    char* next = weights_at(t, k + depth);
    if (gemm_.steps(k + depth) * kPackedBytes == panel_bytes_)
      next = weights_at(t, 0) + panels(t) * panel_bytes_;
    upcoming.add({next + first * panel_bytes_, kPackedBytes, panel_bytes_}, end - first,
                 gemm_.steps(depth));
  }

  // Prefetches the epilogue's operands for these rows, whose loads and stores would otherwise miss.
  void add_epilogue_operands(PrefetchList& upcoming, const Task& t, i64 row, i64 rows) const {
    const Position position = position_of(row);
    for (int op = kEpilogue; op < space_.operands; op++) {
      const bool is_repeat =
          op + 1 < space_.operands && space_.data[op] == space_.data[space_.operands - 1];
      if (arg(op).access == kElement && is_adjacent(op) && step(kM, op) && !is_repeat)
        upcoming.add(epilogue_operand(t, position, op), rows, t.cols);
    }
  }

  // Prefetches the pixels that later windows read, and that these do not.
  void add_next_pixels(PrefetchList& upcoming, i64 row, i64 rows) const {
    const Im2col& x = im2col_;
    const Im2col::Window at = x.window(row);
    const Im2col::Axis &h = x.axes[1], &w = x.axes[kLast];
    const i64 lead =
        h.taps > 1 ? x.position(1, at.index[1], h.taps - 1) + 1 : x.position(1, at.index[1], 0);
    const char* line =
        at.image + x.position(0, at.index[0], 0) * x.pitches[1] + lead * x.pitches[2];
    const i64 first = (at.index[kLast] + rows * (h.taps == 1)) * w.stride;
    const i64 lines = h.taps > 1 ? h.stride : 1;
    upcoming.add({(char*)line + first * lines * x.pitches[3], 1, 0}, 1,
                 rows * w.stride * lines * x.pitches[3]);
  }
  i64 panels(const Task& t) const { return ceil_div(t.cols, panel_cols()); }

  // Multiplies `a` by the weights' rows from `k` on.
  void multiply(const Task& t, Grid a, Grid acc, i64 rows, i64 k, i64 depth, bool add,
                PrefetchList& upcoming) const {
    const i64 cols = ceil_div(t.cols, gemm_.lanes) * gemm_.lanes;
    GemmArgs p{.a = a.data,
               .b = weights_at(t, k),
               .c = acc.data,
               .a_stride = a.row_step,
               .b_stride = kPackedBytes,
               .b_panel_stride = panel_bytes_ * col_unit() / panel_cols(),
               .b_vector_stride = panel_bytes_,
               .c_stride = acc.row_step,
               .m = rows,
               .n = cols,
               .k = gemm_.steps(depth),
               .accumulate = add};
    prefetch(p, upcoming);
    gemm_.multiply(p);
  }

  int run_im2col(const Task& t) const {
    const i64 depth = im2col_.gemm_k(), inputs = im2col_.inputs, size = im2col_.size;
    const i64 count = t.end_row - t.row;
    for (i64 k = 0, kc;; k += kc) {
      i64 weight_row = k;
      kc = min(kc_, depth - k);
      if (skips_taps_ && kc) {
        weight_row = im2col_.weight_row(k);
        kc = min(kc, inputs - k % inputs);
      }
      const bool is_last = k + kc == depth;
      const i64 bytes = gemm_.steps(kc) * gemm_.acc_size;
      for (i64 row = t.row, rows; row < t.end_row; row += rows) {
        rows = t.end_row - row < strip_ + 3 && in_place_ ? t.end_row - row
                                                         : min(strip_, t.end_row - row);
        Grid a{t.scratch + input_, size, bytes + Im2col::kOverrun * (bytes < 256)};
        if (in_place_)
          a = Grid{(char*)im2col_.data, size, im2col_.pitches[kAxes]}.from(row,
                                                                           t.group * inputs + k);
        else im2col_.pack(a.data, a.row_step, t.group, row, rows, k, kc);
        for (i64 i = 0; kc * size < bytes && size == 2 && i < rows; i++)
          *(u16*)a.at(i, kc) = 0;  // a stale NaN would survive its weight of zero
        const i64 done = row - t.row;
        char* acc = t.scratch + acc_ + (blocks_k() ? done : 0) * acc_stride_;
        PrefetchList upcoming;
        if (is_last && !stays_cached_) add_epilogue_operands(upcoming, t, row, rows);
        if (streams_weights_)
          add_next_weights(upcoming, t, weight_row, kc, panels(t) * done / count,
                           panels(t) * (done + rows) / count);
        if (k == 0 && !stays_cached_ && (t.col == 0 || !streams_weights_))
          add_next_pixels(upcoming, row, rows);
        multiply(t, a, {acc, size, acc_stride_}, rows, weight_row, kc, k > 0, upcoming);
        if (int status = is_last ? finish(t, acc, row, rows) : 0) return status;
      }
      if (is_last) return 0;
    }
  }

  // Im2col copies each pixel once for each tap. Here a line of the image is copied once, with its
  // padding, and the rows of A overlap in that copy. Adjacent taps then make one run of K.
  int run_by_lines(const Task& t) const {
    const Im2col& x = im2col_;
    const Im2col::Axis& last = x.axes[kLast];
    const i64 size = x.size, pixel = x.inputs * size, sign = last.dilation < 0 ? -1 : 1;
    const i64 joined = last.dilation == sign && last.tap_step == 1 ? last.taps : 1,
              depth = joined * x.inputs,
              kc = block_size(depth, kAccumulateK * gemm_.group, 16 * gemm_.group);
    const Grid acc{t.scratch + acc_, gemm_.acc_size, acc_stride_};
    char* const line = t.scratch + input_;
    Im2col::Window at = x.window(t.row);
    for (i64 row = t.row, run; row < t.end_row; row += run, x.advance(at, run)) {
      run = min(t.end_row - row, last.windows - at.index[kLast]);
      // A transposed convolution's taps go backwards, and so does its copy.
      const i64 from_end = sign < 0 ? (run - 1) * last.stride : 0,
                start = x.position(kLast, at.index[kLast], 0);
      bool has_sums = false;
      x.each_tap(at, joined, [&](i64 offset, i64 position, i64 tap) {
        if (position == start)
          x.copy_line(line, at.image + offset + from_end * x.pitches[kAxes] + t.group * pixel,
                      start + from_end, sign, x.span(run));
        const Grid a{line + (from_end + (position - start) * sign) * pixel, size,
                     sign * last.stride * pixel};
        for (i64 k = 0; k < depth; k += kc) {
          PrefetchList upcoming;
          if (!has_sums && !stays_cached_) {
            add_epilogue_operands(upcoming, t, row, run);
            add_next_pixels(upcoming, row, run);
          }
          multiply(t, a.from(0, k), acc.from(row - t.row, 0), run, tap * x.inputs + k,
                   min(kc, depth - k), has_sums, upcoming);
          has_sums = true;
        }
      });
      if (!has_sums) __builtin_memset(acc.at(row - t.row, 0), 0, run * acc_stride_);
    }
    return finish(t, acc.data, t.row, t.end_row - t.row);
  }

  int run_depthwise(const Task& t) const {
    const Im2col& x = im2col_;
    const Im2col::Axis& last = x.axes[kLast];
    auto* taps = (DepthwiseArgs::Tap*)(t.scratch + input_);
    Im2col::Window at = x.window(t.row);
    PrefetchList upcoming;
    if (!stays_cached_) {
      add_epilogue_operands(upcoming, t, t.row, t.end_row - t.row);
      if (t.col == 0) add_next_pixels(upcoming, t.row, t.end_row - t.row);
    }
    const i64 bursts =
        ceil_div(t.end_row - t.row, DepthwiseArgs::kWindows) * max<i64>(t.cols / gemm_.lanes, 1);
    PrefetchQueue* queue = upcoming.bytes ? upcoming.schedule(0, bursts) : nullptr;
    const bool slides =
        !x.whole.transposed && last.dilation == 1 && DepthwiseArgs::slides(last.taps, last.stride);
    const i64 row_taps = slides ? last.taps : 1;
    for (i64 row = t.row, run; row < t.end_row; row += run, x.advance(at, run)) {
      run = min(t.end_row - row, last.windows - at.index[kLast]);
      i64 count = 0;
      x.each_tap(at, row_taps, [&](i64 offset, i64 position, i64 tap) {
        taps[count++] = {offset, tap * kPackedBytes, position};
      });
      direct_->depthwise({.taps = taps,
                          .tap_count = count,
                          .row_taps = row_taps,
                          .windows = run,
                          .channels = t.cols,
                          .stride = last.stride,
                          .width = last.size,
                          .image = at.image + t.col * x.size,
                          .weights = weights_at(t, 0),
                          .acc = t.scratch + acc_ + (row - t.row) * acc_stride_,
                          .pixel_stride = x.pitches[kAxes],
                          .panel_stride = panel_bytes_,
                          .acc_stride = acc_stride_,
                          .prefetch = queue});
    }
    return finish(t, t.scratch + acc_, t.row, t.end_row - t.row);
  }

  int run_planar(Task t) const {
    const Im2col& x = im2col_;
    const i64 height = x.axes[1].windows, width = x.axes[2].windows;
    i64 patch = t.row;
    const i64 left = next_digit(patch, patches(2)) * planes_.width,
              top = next_digit(patch, patches(1)) * planes_.lines;
    const i64 row = (patch * height + top) * width + left, lines = min(planes_.lines, height - top),
              windows = min(planes_.width, width - left);
    planes_.fill(x, t.scratch + input_, x.window(row), lines, t.group * x.inputs);
    const i64 together = windows == width ? lines : 1;
    for (; t.col < outputs_; t.col += strip_) {
      t.cols = min(strip_, outputs_ - t.col);
      for (i64 i = 0; i < (depthwise_ ? t.cols : 1); i++)
        direct_->planar({.taps = (const i64*)(t.scratch + offsets_),
                         .k = x.gemm_k(),
                         .lines = lines,
                         .windows = windows,
                         .outputs = depthwise_ ? 1 : t.cols,
                         .image = t.scratch + input_ + i * planes_.plane,
                         .weights = weights_at(t, 0) + i * x.size,
                         .acc = t.scratch + acc_ + i * acc_stride_,
                         .line_stride = x.axes[1].stride * planes_.pitch,
                         .acc_stride = acc_stride_});
      for (i64 line = 0; line < lines; line += together)
        if (int status = finish(t, t.scratch + acc_ + line * windows * x.size, row + line * width,
                                together * windows))
          return status;
    }
    return 0;
  }

  // A tile's image, and its first window along each axis.
  struct Corner {
    i64 image, y, x;
  };
  Corner corner(i64 tile) const {
    return {tile / tiles(2) / tiles(1), tile / tiles(2) % tiles(1) * kTile,
            tile % tiles(2) * kTile};
  }

  int run_winograd(const Task& whole) const {
    const Im2col& x = im2col_;
    const i64 inputs = x.inputs, count = whole.end_row - whole.row;
    char *const scratch = whole.scratch,
                *zeros = (char*)__builtin_memset(scratch + zeros_, 0, inputs * 4);
    for (i64 tile = 0; tile < count; tile++) {
      const Corner at = corner(whole.row + tile);
      const char *pixels[kPoints], **pixel = pixels;
      for (i64 i = 0, y = x.position(1, at.y, 0); i < Winograd::kIn; i++, y++)
        for (i64 j = 0, col = x.position(2, at.x, 0); j < Winograd::kIn; j++, col++)
          *pixel++ = x.is_inside(1, y) && x.is_inside(2, col)
                         ? x.data + at.image * x.pitches[0] + y * x.pitches[2] + col * x.pitches[3]
                         : zeros;
      winograd_->transform_input(pixels, scratch + input_ + tile * inputs * 4, input_step_, inputs);
    }
    const i64 height = x.axes[1].windows, width = x.axes[2].windows;
    for (Task t = whole; t.col < whole.col + whole.cols; t.col += nc_) {
      t.cols = min(nc_, whole.col + whole.cols - t.col);
      for (i64 point = 0; point < kPoints; point++)
        for (i64 k = 0; k < inputs; k += kc_) {
          const i64 depth = min(kc_, inputs - k), row = point * inputs + k;
          PrefetchList upcoming;
          add_next_weights(upcoming, t, row, depth, 0, panels(t));
          multiply(t, {scratch + input_ + point * input_step_ + k * 4, 4, inputs * 4},
                   {scratch + products_ + point * product_step_, 4, nc_ * 4}, count, row, depth,
                   k > 0, upcoming);
        }
      for (i64 tile = 0; tile < count; tile++) {
        const Corner at = corner(whole.row + tile);
        winograd_->transform_output(scratch + products_ + tile * nc_ * 4, product_step_,
                                    scratch + acc_, acc_stride_, t.cols);
        for (i64 y = at.y; y < min(at.y + kTile, height); y++)
          if (int status = finish(t, scratch + acc_ + (y - at.y) * kTile * acc_stride_,
                                  (at.image * height + y) * width + at.x, min(kTile, width - at.x)))
            return status;
      }
    }
    return 0;
  }

  const DirectConv* const direct_;
  const Winograd* const winograd_;
  const Im2col& im2col_;
  Host& host_;
  f64 cost_;
  int threads_;
  bool depthwise_, streams_weights_, by_lines_, planar_, skips_taps_, compacts_;
  bool stays_cached_;  // the image and the result fit in L2, so neither is worth prefetching
  bool in_place_;      // the image is the im2col matrix already
  Planes planes_;
  int m_shares_;              // threads' shares of M, each of `m_blocks_` blocks
  i64 m_, groups_, outputs_;  // the outputs are one group's
  i64 panels_, panel_bytes_;  // of one group's packed weights
  i64 mc_, task_cols_, m_blocks_, n_blocks_, strip_, kc_;
  i64 input_, offsets_, zeros_, products_, input_step_, product_step_;  // in each thread's scratch
  char *weights_, *memory_;
};

}  // namespace opsmith
