// Runs a convolution with its epilogue.
//
// It is a matmul whose rows are windows. A strip of them is gathered into the first-level cache
// just before it is multiplied. Depthwise and Winograd's convolutions make their sums another way,
// and so do those of few outputs.
#pragma once
#include "planes.h"
#include "strips.h"

namespace opsmith {

// The rows and the batch of its Space are the result's places, last first, and then the images.
class Convolve : Strips {
 public:
  // One of `taps` and `winograd` may be given. With `winograd`, the weights are packed for it.
  struct Units {
    const Matmul& kernel;
    const Gemm& gemm;
    const Taps* taps;
    const Winograd* winograd;
  };

  static int run(const Units& units, const Geometry& geometry, Space& space, Host& host) {
    if (space.count(kN, space.rank) == 0) return 0;
    while (space.rank < kM + kAxes + 1) space.insert_unit(space.rank - 1);
    i64 phases[kAxes], phase[kAxes], places[kAxes], count = 1;
    for (int d = 0; d < kAxes; d++) {
      places[d] = space.shape[kM + kLast - d];
      count *= phases[d] = geometry.transposed ? min(geometry.axes[d].stride, places[d]) : 1;
    }
    // A host that measures a call refuses all memory, so the other phases must still ask.
    int failure = 0;
    for (i64 index = 0; index < count && (!failure || failure == kNoMemory); index++) {
      for (i64 d = 0, rest = index; d < kAxes; rest /= phases[d++]) phase[d] = rest % phases[d];
      const Patches patches(geometry, space.data[kA], units.gemm.acc_size, places, phase);
      Space own;
      own.take(space);
      for (int d = 0; d < kAxes && geometry.transposed; d++)
        own.slice(kM + kLast - d, phase[d], geometry.axes[d].stride, patches.axes[d].windows);
      if (int status = Convolve(units, patches, own, host).run()) failure = status;
    }
    return failure;
  }

 private:
  static constexpr int kAxes = Geometry::kAxes, kLast = Geometry::kLast;
  static constexpr i64 kTile = Winograd::kOut, kPoints = Winograd::kIn * Winograd::kIn;

  Convolve(const Units& units, const Patches& patches, Space& space, Host& host)
      : Strips(units.kernel, units.gemm, space),
        taps_(units.taps),
        winograd_(units.winograd),
        patches_(patches),
        host_(host),
        rows_(space.count(kM, space.rank)) {
    const Geometry& whole = patches.whole;
    const bool each_alone = patches.inputs == 1 && whole.groups == space.shape[kN];
    depthwise_ = each_alone && taps_;
    groups_ = depthwise_ ? 1 : whole.groups;
    outputs_ = space.shape[kN] / groups_;
    column_bytes_ = (winograd_ ? kPoints : whole.taps()) * patches.inputs * kPackedBytes;
    columns_ = ceil_div(outputs_ * gemm_.acc_size, kPackedBytes);
    by_planes_ = suits_planes() &&
                 planes_.plan(patches, depthwise_ ? outputs_ : patches.inputs, gemm_.lanes);
    cost_ = (f64)rows_ * space.shape[kN] *
            ((depthwise_ || by_planes_ ? 1.0
              : winograd_              ? 0.2
                                       : 0.5) *
                 patches.depth() / gemm_.lanes +
             element_cost(kernel_.epilogue));
    threads_ = host.threads_for(cost_);
    shares_ = threads_;
    space.merge(kM, space.rank);
    if (space.rank == kM) space.insert_unit(kM);
    by_taps_ = !winograd_ && !depthwise_ && !by_planes_ && !patches.is_pointwise &&
               outputs_ <= 32 && patches.inputs >= 32 && patches.axes[kLast].windows >= Gemm::kMR;
    winograd_                ? plan_tiles()
    : by_planes_             ? plan_planes()
    : depthwise_ || by_taps_ ? plan_lines()
                             : plan_products();
    row_blocks_ = ceil_div(rows_, block_rows_ * shares_);
    col_blocks_ = ceil_div(outputs_, block_cols_);
  }

  // The size of equal blocks that are at most `most`, and a multiple of `unit`.
  static i64 block(i64 total, i64 most, i64 unit, i64 count_unit = 1) {
    const i64 count = ceil_div(ceil_div(total, most), count_unit) * count_unit;
    return max<i64>(ceil_div(ceil_div(total, max<i64>(count, 1)), unit), 1) * unit;
  }
  i64 column_cols() const { return kPackedBytes / gemm_.acc_size; }
  i64 col_unit() const { return max<i64>(gemm_.nr, column_cols()); }
  i64 whole_columns(i64 cols) const { return ceil_div(cols, column_cols()) * column_cols(); }

  void plan_products() {
    const i64 depth = patches_.depth(), size = gemm_.acc_size;
    slice_ = block(patches_.skips_taps ? patches_.inputs : depth, kAccumulateK, 16);
    // Weights that many rows use stay in the cache. Otherwise they stream through it once.
    const i64 fit = kL2Bytes / max<i64>(depth * size, 1);
    streams_ = rows_ <= 256 || fit < min<i64>(outputs_, 128);
    // A thread that keeps its rows from step to step reads what it wrote itself.
    const bool by_columns = outputs_ >= threads_ * col_unit() && groups_ == 1 &&
                            depth * outputs_ > 4 * rows_ * (patches_.inputs + outputs_);
    shares_ = by_columns ? 1 : threads_;
    block_cols_ =
        block(outputs_, streams_ ? 256 : min<i64>(fit, 512), col_unit(), threads_ / shares_);
    nc_ = whole_columns(block_cols_ = min(block_cols_, outputs_));
    strip_ = nc_ <= 64 && patches_.is_pointwise ? 48 : nc_ <= 128 && slice_ <= 192 ? 24 : 12;
    block_rows_ = streams_ ? block(rows_, 256, Gemm::kMR, shares_) : strip_;
    left_ = layout_.add(strip_ * (slice_ * size + Patches::kSpill));
    plan_strips(is_sliced() ? block_rows_ + strip_ : 2 * strip_, 2 * strip_);
  }

  bool is_sliced() const { return patches_.skips_taps || patches_.depth() > slice_; }

  // Blocks are whole lines of windows, or equal parts of one.
  void plan_lines() {
    nc_ = whole_columns(block_cols_ = min(block(outputs_, 256, column_cols()), outputs_));
    const i64 fit = by_taps_ ? 48 : kL1Bytes / (nc_ * gemm_.acc_size),
              line = patches_.axes[kLast].windows;
    strip_ = block_rows_ = line <= fit ? fit / line * line : block(line, fit, 1);
    left_ = layout_.add(patches_.whole.taps() * sizeof(TapRun::Tap));
    plan_strips(strip_, strip_);
  }

  // Outputs that cannot fill a vector, or sums that cost less than transposing them would.
  bool suits_planes() const {
    const int last = space_.operands - 1;
    if (!taps_ || winograd_ || patches_.depth() == 0) return false;
    if (depthwise_) return 2 * outputs_ < column_cols();
    return (outputs_ < column_cols() && !patches_.is_pointwise) ||
           (patches_.depth() <= Taps::kShallow && step(kM, last) == slot(last).size);
  }

  // Its rows are parts of an image.
  void plan_planes() {
    rows_ = rows_ / patches_.axes[1].windows / patches_.axes[2].windows * parts(1) * parts(2);
    along_ = kM;
    block_rows_ = 1;
    block_cols_ = outputs_;
    nc_ = whole_columns(planes_.lines * planes_.width + gemm_.lanes);
    left_ = layout_.add(planes_.bytes);
    offsets_ = layout_.add(patches_.depth() * sizeof(i64));
    strip_ = min(outputs_, column_cols());
    plan_strips(strip_, strip_);
  }
  i64 parts(int d) const {
    return ceil_div(patches_.axes[d].windows, d == 1 ? planes_.lines : planes_.width);
  }

  // Its rows are tiles.
  void plan_tiles() {
    const i64 inputs = patches_.inputs;
    rows_ = rows_ / patches_.windows() * tiles(1) * tiles(2);
    const bool by_columns = rows_ < 24 * threads_;
    shares_ = by_columns ? 1 : threads_;
    block_rows_ = block(rows_, inputs <= 64 ? 18 : 36, 1, shares_);
    block_cols_ = by_columns ? block(outputs_, outputs_, col_unit(), threads_) : outputs_;
    nc_ = whole_columns(min<i64>(outputs_, 64));
    slice_ = block(inputs, kAccumulateK, 16);
    // The 36 matrices must not share cache sets.
    spread_step_ = block_rows_ * inputs * 4 | 64;
    product_step_ = block_rows_ * nc_ * 4 | 64;
    zeros_ = layout_.add(inputs * 4);
    left_ = layout_.add(kPoints * spread_step_);
    products_ = layout_.add(kPoints * product_step_);
    plan_strips(kTile * kTile, kTile);
  }
  i64 tiles(int d) const { return ceil_div(patches_.axes[d].windows, kTile); }

  int run() {
    const i64 packed = kernel_.b == kPrepacked ? 0 : groups_ * columns_ * column_bytes_;
    weights_ = host_.scratch(host_, packed + threads_ * layout_.bytes);
    if (!weights_) return kNoMemory;
    memory_ = weights_ + packed;
    if (kernel_.b == kPrepacked) weights_ = space_.data[kB];
    else host_.run(pack, this, groups_ * columns_, packed / 8.0, host_.threads_for(packed / 8.0));
    return host_.run(work, this, row_blocks_ * col_blocks_ * groups_ * shares_, cost_, threads_);
  }

  // Into columns, as passes/pack.py does with constants.
  static int pack(const void* context, i64 begin, i64 end, int) {
    const Convolve& self = *(const Convolve*)context;
    const i64 size = self.gemm_.acc_size, pitch = self.space_.shape[kN] * size;
    for (i64 column = begin; column < end; column++) {
      const i64 at = column % self.columns_ * kPackedBytes, own = self.outputs_ * size;
      const char* from = self.space_.data[kB] + column / self.columns_ * own + at;
      char* to = self.weights_ + column * self.column_bytes_;
      for (const char* stop = to + self.column_bytes_; to != stop;
           to += kPackedBytes, from += pitch) {
        if (own - at >= kPackedBytes) __builtin_memcpy(to, from, kPackedBytes);
        else __builtin_memcpy(__builtin_memset(to, 0, kPackedBytes), from, own - at);
      }
    }
    return 0;
  }

  struct Task {
    char* own;
    i64 group, row, end_row, col, cols;
  };

  Task block_at(i64 index, int thread) const {
    const i64 in_share = next_digit(index, row_blocks_),
              col = next_digit(index, col_blocks_) * block_cols_;
    const i64 group = next_digit(index, groups_),
              row = (index * row_blocks_ + in_share) * block_rows_;
    return {memory_ + thread * layout_.bytes, group, row,
            min(row + block_rows_, rows_),    col,   min(block_cols_, outputs_ - col)};
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const Convolve& self = *(const Convolve*)context;
    if (self.by_planes_)
      self.planes_.list_taps(self.patches_, (i64*)(self.block_at(0, thread).own + self.offsets_));
    for (i64 index = begin; index < end; index++) {
      if (self.host_.is_stopped()) return kStopped;
      const Task b = self.block_at(index, thread);
      if (b.row >= b.end_row) continue;
      if (int status = self.winograd_    ? self.run_tiles(b)
                       : self.by_planes_ ? self.run_planes(b)
                       : self.depthwise_ ? self.run_depthwise(b)
                       : self.by_taps_   ? self.run_taps(b)
                                         : self.run_products(b))
        return status;
    }
    return 0;
  }

  // Where a row is in the Space.
  struct Place {
    i64 index[kAxes + 1];
  };
  Place place_of(i64 row) const {
    Place place;
    for (int d = kM; d < space_.rank - 1; row /= space_.shape[d++])
      place.index[d - kM] = row % space_.shape[d];
    place.index[space_.rank - 1 - kM] = row;
    return place;
  }

  Grid epilogue_operand(const Task& b, const Place& place, int k) const {
    char* origin = space_.data[k] + (b.group * outputs_ + b.col) * step(kN, k);
    for (int d = kM; d < space_.rank; d++) origin += place.index[d - kM] * step(d, k);
    return {origin, step(kN, k), step(kM, k)};
  }

  // Runs the epilogue, on each run of rows that are evenly spaced in all of its operands.
  int finish(const Task& b, char* sums, i64 row, i64 rows) const {
    const i64 stride = by_planes_ ? gemm_.acc_size : acc_stride_;
    for (i64 run; rows > 0; row += run, rows -= run, sums += run * stride) {
      const Place place = place_of(row);
      run = min(rows, space_.shape[kM] - place.index[0]);
      auto extra = [&](int k) {
        const Grid grid = epilogue_operand(b, place, k);
        return by_planes_ ? grid.transposed() : grid;
      };
      if (int status =
              epilogue(b.own, sums, by_planes_ ? b.cols : run, by_planes_ ? run : b.cols, extra))
        return status;
    }
    return 0;
  }

  char* weights_at(const Task& b, i64 k) const {
    return weights_ + (b.group * columns_ + b.col / column_cols()) * column_bytes_ +
           k * kPackedBytes;
  }

  // Columns [first, end) of the weights that come after `depth` rows from `k`. Past the last are
  // most likely the next convolution's.
  void add_next_weights(PrefetchList& upcoming, const Task& b, i64 k, i64 depth, i64 first,
                        i64 end) const {
    char* next = weights_at(b, k + depth);
    if ((k + depth) * kPackedBytes == column_bytes_)
      next = weights_at(b, 0) + columns(b) * column_bytes_;
    upcoming.add({next + first * column_bytes_, kPackedBytes, column_bytes_}, end - first, depth);
  }

  // The epilogue's operands for these rows, whose loads and stores would otherwise wait.
  void add_extras(PrefetchList& upcoming, const Task& b, i64 row, i64 rows) const {
    const Place place = place_of(row);
    for (int k = kEpilogue; k < space_.operands; k++) {
      const bool is_repeat =
          k + 1 < space_.operands && space_.data[k] == space_.data[space_.operands - 1];
      if (slot(k).access == kElement && is_adjacent(k) && step(kM, k) && !is_repeat)
        upcoming.add(epilogue_operand(b, place, k), rows, b.cols);
    }
  }

  // What the image has for later windows than these, and that these do not read.
  void add_next_pixels(PrefetchList& upcoming, i64 row, i64 rows) const {
    const Patches& x = patches_;
    const Patches::Window at = x.window(row);
    const Patches::Axis &down = x.axes[1], &along = x.axes[kLast];
    const i64 lead =
        down.taps > 1 ? x.place(1, at.index[1], down.taps - 1) + 1 : x.place(1, at.index[1], 0);
    const char* line = at.image + x.place(0, at.index[0], 0) * x.pitches[1] + lead * x.pitches[2];
    const i64 first = (at.index[kLast] + rows * (down.taps == 1)) * along.stride;
    const i64 lines = down.taps > 1 ? down.stride : 1;
    upcoming.add({(char*)line + first * lines * x.pitches[3], 1, 0}, 1,
                 rows * along.stride * lines * x.pitches[3]);
  }
  i64 columns(const Task& b) const { return ceil_div(b.cols, column_cols()); }

  // With the weights from row `k` on.
  void multiply(const Task& b, Grid left, Grid sums, i64 rows, i64 k, i64 depth, bool add,
                PrefetchList& upcoming) const {
    const i64 cols = ceil_div(b.cols, gemm_.lanes) * gemm_.lanes;
    GemmArgs p{left.data,     weights_at(b, k),
               sums.data,     left.row_step,
               kPackedBytes,  column_bytes_ * col_unit() / column_cols(),
               column_bytes_, sums.row_step,
               rows,          cols,
               depth,         add};
    prefetch(p, upcoming);
    gemm_.multiply(p);
  }

  int run_products(const Task& b) const {
    const i64 depth = patches_.depth(), inputs = patches_.inputs, size = gemm_.acc_size;
    const i64 count = b.end_row - b.row;
    for (i64 k = 0, slice;; k += slice) {
      i64 weight_row = k;
      slice = min(slice_, depth - k);
      if (patches_.skips_taps && slice) {
        i64 tap[kAxes];
        patches_.split_tap(k / inputs, tap);
        weight_row = patches_.weight_tap(tap) * inputs + k % inputs;
        slice = min(slice, inputs - k % inputs);
      }
      const bool is_last = k + slice == depth;
      for (i64 row = b.row, rows; row < b.end_row; row += rows) {
        rows = b.end_row - row < strip_ + 3 && patches_.is_pointwise ? b.end_row - row
                                                                     : min(strip_, b.end_row - row);
        Grid left{b.own + left_, size, slice * size + Patches::kSpill * (slice < 64)};
        if (patches_.is_pointwise)
          left = Grid{(char*)patches_.data, size, patches_.pitches[kAxes]}.from(
              row, b.group * inputs + k);
        else patches_.gather(left.data, left.row_step, b.group, row, rows, k, slice);
        const i64 done = row - b.row;
        char* sums = b.own + acc_ + (is_sliced() ? done : 0) * acc_stride_;
        PrefetchList upcoming;
        if (is_last) add_extras(upcoming, b, row, rows);
        if (streams_)
          add_next_weights(upcoming, b, weight_row, slice, columns(b) * done / count,
                           columns(b) * (done + rows) / count);
        if (k == 0 && (b.col == 0 || !streams_)) add_next_pixels(upcoming, row, rows);
        multiply(b, left, {sums, size, acc_stride_}, rows, weight_row, slice, k > 0, upcoming);
        if (int status = is_last ? finish(b, sums, row, rows) : 0) return status;
      }
      if (is_last) return 0;
    }
  }

  // For few outputs, a copy would cost as much as its products. So each tap is a product of its
  // own, over the windows of a line in which it is not padding.
  int run_taps(const Task& b) const {
    const Patches& x = patches_;
    const Patches::Axis& last = x.axes[kLast];
    const i64 size = gemm_.acc_size, pitch = last.stride * x.pitches[kAxes];
    const Grid sums{b.own + acc_, size, acc_stride_};
    __builtin_memset(sums.data, 0, (b.end_row - b.row) * acc_stride_);
    Patches::Window at = x.window(b.row);
    for (i64 row = b.row, run; row < b.end_row; row += run, x.advance(at, run)) {
      run = min(b.end_row - row, last.windows - at.index[kLast]);
      x.each_tap(at, [&](i64 offset, i64 place, i64 tap) {
        const i64 first = place < 0 ? ceil_div(-place, last.stride) : 0,
                  end = min(run, ceil_div(last.size - place, last.stride));
        const char* left = at.image + offset + first * pitch + b.group * x.inputs * size;
        PrefetchList upcoming;
        for (i64 k = 0; first < end && k < x.inputs; k += kAccumulateK)
          multiply(b, {(char*)left + k * size, size, pitch}, sums.from(row - b.row + first, 0),
                   end - first, tap * x.inputs + k, min(kAccumulateK, x.inputs - k), true,
                   upcoming);
      });
    }
    return finish(b, sums.data, b.row, b.end_row - b.row);
  }

  int run_depthwise(const Task& b) const {
    const Patches& x = patches_;
    const Patches::Axis& last = x.axes[kLast];
    auto* taps = (TapRun::Tap*)(b.own + left_);
    Patches::Window at = x.window(b.row);
    PrefetchList upcoming;
    add_extras(upcoming, b, b.row, b.end_row - b.row);
    if (b.col == 0) add_next_pixels(upcoming, b.row, b.end_row - b.row);
    PrefetchQueue* ahead =
        upcoming.schedule(0, (b.end_row - b.row) * ceil_div(b.cols, gemm_.lanes));
    for (i64 row = b.row, run; row < b.end_row; row += run, x.advance(at, run)) {
      const i64 first = at.index[kLast],
                ends[] = {x.place(kLast, first, 0), x.place(kLast, first, last.taps - 1)};
      const i64 room = last.size - 1 - max(ends[0], ends[1]);
      run = min(ends[0], ends[1]) < 0 || room < 0 ? 1 : room / last.stride + 1;
      run = min(run, min(b.end_row - row, last.windows - first));
      i64 count = 0;
      x.each_tap(at, [&](i64 offset, i64 place, i64 tap) {
        if (x.is_inside(kLast, place)) taps[count++] = {offset, tap * kPackedBytes};
      });
      taps_->depthwise({taps, count, run, b.cols, at.image + b.col * x.size, weights_at(b, 0),
                        b.own + acc_ + (row - b.row) * acc_stride_, last.stride * x.pitches[kAxes],
                        column_bytes_, acc_stride_, ahead});
    }
    return finish(b, b.own + acc_, b.row, b.end_row - b.row);
  }

  int run_planes(Task b) const {
    const Patches& x = patches_;
    const i64 height = x.axes[1].windows, width = x.axes[2].windows;
    i64 part = b.row;
    const i64 left = next_digit(part, parts(2)) * planes_.width,
              top = next_digit(part, parts(1)) * planes_.lines;
    const i64 row = (part * height + top) * width + left, lines = min(planes_.lines, height - top),
              windows = min(planes_.width, width - left);
    planes_.fill(x, b.own + left_, x.window(row), lines, b.group * x.inputs);
    const i64 together = windows == width ? lines : 1;
    for (; b.col < outputs_; b.col += strip_) {
      b.cols = min(strip_, outputs_ - b.col);
      for (i64 i = 0; i < (depthwise_ ? b.cols : 1); i++)
        taps_->planes({(const i64*)(b.own + offsets_), x.depth(), lines, windows,
                       depthwise_ ? 1 : b.cols, b.own + left_ + i * planes_.plane,
                       weights_at(b, 0) + i * x.size, b.own + acc_ + i * acc_stride_,
                       x.axes[1].stride * planes_.pitch, acc_stride_});
      for (i64 line = 0; line < lines; line += together)
        if (int status = finish(b, b.own + acc_ + line * windows * x.size, row + line * width,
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

  int run_tiles(const Task& whole) const {
    const Patches& x = patches_;
    const i64 inputs = x.inputs, count = whole.end_row - whole.row;
    char *const own = whole.own, *zeros = (char*)__builtin_memset(own + zeros_, 0, inputs * 4);
    for (i64 tile = 0; tile < count; tile++) {
      const Corner at = corner(whole.row + tile);
      const char *pixels[kPoints], **pixel = pixels;
      for (i64 i = 0, y = x.place(1, at.y, 0); i < Winograd::kIn; i++, y++)
        for (i64 j = 0, col = x.place(2, at.x, 0); j < Winograd::kIn; j++, col++)
          *pixel++ = x.is_inside(1, y) && x.is_inside(2, col)
                         ? x.data + at.image * x.pitches[0] + y * x.pitches[2] + col * x.pitches[3]
                         : zeros;
      winograd_->spread(pixels, own + left_ + tile * inputs * 4, spread_step_, inputs);
    }
    const i64 height = x.axes[1].windows, width = x.axes[2].windows;
    for (Task b = whole; b.col < whole.col + whole.cols; b.col += nc_) {
      b.cols = min(nc_, whole.col + whole.cols - b.col);
      for (i64 point = 0; point < kPoints; point++)
        for (i64 k = 0; k < inputs; k += slice_) {
          const i64 depth = min(slice_, inputs - k), row = point * inputs + k;
          PrefetchList upcoming;
          add_next_weights(upcoming, b, row, depth, 0, columns(b));
          multiply(b, {own + left_ + point * spread_step_ + k * 4, 4, inputs * 4},
                   {own + products_ + point * product_step_, 4, nc_ * 4}, count, row, depth, k > 0,
                   upcoming);
        }
      for (i64 tile = 0; tile < count; tile++) {
        const Corner at = corner(whole.row + tile);
        winograd_->join(own + products_ + tile * nc_ * 4, product_step_, own + acc_, acc_stride_,
                        b.cols);
        for (i64 y = at.y; y < min(at.y + kTile, height); y++)
          if (int status = finish(b, own + acc_ + (y - at.y) * kTile * acc_stride_,
                                  (at.image * height + y) * width + at.x, min(kTile, width - at.x)))
            return status;
      }
    }
    return 0;
  }

  const Taps* const taps_;
  const Winograd* const winograd_;
  const Patches& patches_;
  Host& host_;
  f64 cost_;
  int threads_;
  bool depthwise_, streams_, by_taps_, by_planes_;
  Planes planes_;
  int shares_;                   // of the rows, each with `row_blocks_` blocks
  i64 rows_, groups_, outputs_;  // the outputs are one group's
  i64 columns_, column_bytes_;   // of one group's packed weights
  i64 block_rows_, block_cols_, row_blocks_, col_blocks_, strip_, slice_;
  i64 left_, offsets_, zeros_, products_, spread_step_, product_step_;  // in each thread's memory
  char *weights_, *memory_;
};

}  // namespace opsmith
