// Launches a program's steps on a CUDA stream. Nothing here waits for the device, except to time
// a matmul's tile shapes when it first meets a size.
#pragma once
#include <initializer_list>

#include "driver.h"
#include "launch.h"
#include "program.h"

namespace opsmith {

constexpr int kNeedsCode = -5;

// cuda/units.py writes these two as lists of words.
struct DeviceCode {
  const char *image, *name;  // null if it has not been compiled
  i64 architecture, threads, shared_bytes, tile_rows, tile_cols;
  Driver::Handle handle;
  u64 prepared;  // a bit for each device
};

struct DeviceKernel {
  DeviceCode* codes;  // `code_count` for each architecture
  i64 code_count, architectures;
  const i64* sizes;        // of each operand's element: 0 for one on the host, negative for an output
  const i64* accesses;     // of a matmul's operands
  const Kernel* prelude;   // computes `values` numbers from the operands on the host
  i64 values, lanes;
  i64 folds, stages, scans;  // of a reduction; `stages` has a bit for each that goes over the rows
  i32* choices;              // a matmul's fastest tile for each class of size, plus one
};

class Launcher : public Session {
 public:
  using Session::Session;

  bool dry = false;            // only measure the scratch memory, and find what must be compiled
  bool compiles = false;       // the caller can compile `wanted` and try again
  DeviceCode* wanted = nullptr;
  char* scratch = nullptr;
  i64 scratch_bytes = 0;

  int step(i64 kind, const i64* p, Space& space) {
    const DeviceKernel& kernel = *(const DeviceKernel*)p[0];
    if (space.count(kind == Run::kReduce ? p[1] : kind == Run::kMatmul, space.rank) == 0) return 0;
    if (kind == Run::kTake) return __builtin_memcpy(values_, p + 1, 8), __builtin_memcpy(values_ + 1, p + 2, 8), map(kernel, space);
    if (int status = run_prelude(kernel, space)) return status;
    if (kind == Run::kMap) return map(kernel, space);
    return kind == Run::kReduce ? reduce(kernel, space, p[1], p[2]) : matmul(kernel, space);
  }

 private:
  enum Entry { kVectors, kNarrow, kWide };  // of an elementwise kernel or a reduction
  static constexpr i64 kEnoughBlocks = 1024;  // fixed, so that no result depends on the device
  static constexpr int kTiles = 3;

  static i64 size_of(const DeviceKernel& kernel, int k) { return max(kernel.sizes[k], -kernel.sizes[k]); }

  int run_prelude(const DeviceKernel& kernel, const Space& space) {
    if (!kernel.prelude) return 0;
    char* data[2 * kMaxOperands];
    static const i64 no_strides[2 * kMaxOperands] = {};
    int count = 0;
    for (int k = 0; k < space.operands; k++)
      if (!kernel.sizes[k]) data[count++] = space.data[k];
    for (int i = 0; i < kernel.values; i++) data[count++] = values_[i].bytes;
    Tile tile{1, 1, data, no_strides, false};
    return kernel.prelude->loop(&tile);
  }

  DeviceCode* code_for(const DeviceKernel& kernel, int index) {
    for (i64 i = kernel.architectures - 1; i >= 0; i--) {
      DeviceCode* code = kernel.codes + i * kernel.code_count + index;
      if (code->architecture / 10 == gpu.architecture / 10 && code->architecture <= gpu.architecture) return code;
    }
    return refuse("the library has no code for this GPU; build it with --target cuda-sm_XX"), nullptr;
  }

  int launch(DeviceCode* code, i64 x, i64 y, void** arguments) {
    if (!code) return kDeviceError;
    if (x >> 31) return kTooLarge;
    if (dry) return 0;
    if (!(__atomic_load_n(&code->prepared, __ATOMIC_ACQUIRE) >> device & 1)) {
      Driver::Lock lock;
      Driver::Handle library;
      if (!code->handle && !(OPS_CUDA(cuLibraryLoadData, &library, code->image, nullptr, nullptr, 0, nullptr, nullptr, 0) &&
                             OPS_CUDA(cuLibraryGetKernel, &code->handle, library, code->name)))
        return kDeviceError;
      if (code->shared_bytes && !OPS_CUDA(cuKernelSetAttribute, Driver::kMaxDynamicShared, code->shared_bytes, code->handle, gpu.handle)) return kDeviceError;
      __atomic_or_fetch(&code->prepared, u64(1) << device, __ATOMIC_RELEASE);
    }
    return OPS_CUDA(cuLaunchKernel, code->handle, x, y, 1, code->threads, 1, 1, code->shared_bytes, stream, arguments, nullptr) ? 0 : kDeviceError;
  }

  static Divisor divisor(i64 size) {
    u32 shift = 0;
    while (shift < 31 && i64(1) << shift < size) shift++;
    return {size, size < 1 || size >> 31 ? 0 : u32((((u64(1) << shift) - size) << 32) / size + 1), shift};
  }

  // Whether 32 bits hold every position and offset, with room for a block past the end.
  static bool is_narrow(const Space& space) {
    f64 count = 1;
    for (int d = 0; d < space.rank; d++) count *= max<i64>(space.shape[d], 1);
    for (int k = 0; k < space.operands; k++) {
      f64 span = 0;
      for (int d = 0; d < space.rank; d++) span += (f64)space.shape[d] * space.distance(d, k);
      count = max(count, span);
    }
    return count < 0x1p31 - 0x1p24;
  }

  // Fills the argument, for `inner` inner dimensions.
  Geometry& pack(const DeviceKernel& kernel, const Space& space, int inner) {
    Geometry& g = packed_.g = {};
    g.inner_rank = inner, g.outer_rank = space.rank - inner, g.stage = -1;
    g.length = space.count(0, inner), g.rows = space.count(inner, space.rank);
    g.whole_vectors = inner == 1 && kernel.lanes > 1;
    auto place = [&](int d) { return d < inner ? d : d - inner + kSideRank; };
    for (int d = 0; d < space.rank; d++) g.dims[place(d)] = divisor(space.shape[d]);
    DeviceOperand* operand = packed_.operands;
    for (int k = 0; k < space.operands; k++) {
      if (!kernel.sizes[k]) continue;
      *operand = {space.data[k], {}};
      u64 bits = (u64)space.data[k];
      for (int d = 0; d < space.rank; d++) operand->strides[place(d)] = space.strides[d][k], bits |= d < inner ? 0 : space.strides[d][k];
      i64 size = size_of(kernel, k), step = operand++->strides[0];
      g.whole_vectors &= step == 0 || (step == size && bits % min<i64>(16, size * kernel.lanes) == 0);
    }
    __builtin_memcpy((void*)operand, values_, sizeof(HostValue) * kernel.values);
    return g;
  }

  int launch_packed(const DeviceKernel& kernel, Entry entry, i64 x, i64 y) {
    void* arguments[] = {&packed_};
    return launch(code_for(kernel, entry), x, y, arguments);
  }

  // Runs `body` for each position of the outermost dimension, with that dimension left out.
  template <class Body> static int for_each_outermost(Space& space, Body body) {
    const int last = --space.rank;
    int status = 0;
    i64 i = 0;
    for (; i < space.shape[last] && !status; i++) {
      status = body();
      for (int k = 0; k < space.operands; k++) space.data[k] += space.strides[last][k];
    }
    for (int k = 0; k < space.operands; k++) space.data[k] -= i * space.strides[last][k];
    space.rank++;
    return status;
  }

  int map(const DeviceKernel& kernel, Space& space) {
    space.sort(0, space.rank, space.operands - 1);
    if (space.merge(0, space.rank) == 0) space.insert_unit(0);
    return map_merged(kernel, space);
  }

  int map_merged(const DeviceKernel& kernel, Space& space) {
    if (space.rank > kSideRank + 1) return for_each_outermost(space, [&] { return map_merged(kernel, space); });
    Geometry& g = pack(kernel, space, 1);
    Entry entry = !is_narrow(space) ? kWide : g.whole_vectors && g.length >= kernel.lanes ? kVectors : kNarrow;
    g.steps = divisor(ceil_div(g.length, entry == kNarrow ? 1 : kernel.lanes));
    return launch_packed(kernel, entry, ceil_div(g.steps.size * g.rows, kBlockThreads), 1);
  }

  // As on the CPU, how the work is cut depends on the shape alone.
  int reduce(const DeviceKernel& kernel, Space& space, int reduced, i64 trailing) {
    int inner = space.merge(0, reduced);
    if (inner == 0) space.insert_unit(inner++);
    space.merge(inner, space.rank);
    if (inner > kSideRank || space.rank - inner > kSideRank) return refuse("a reduction has more than six separate dimensions on one side"), kDeviceError;
    Geometry& g = pack(kernel, space, inner);
    g.across = trailing >= 16;
    const i64 step = g.across ? 1 : kernel.lanes;
    // Lanes join a row while each still gets a few steps, or the device would stay idle.
    for (int most = g.across ? 3 : 8; g.lane_bits < most && step << g.lane_bits < g.length; g.lane_bits++) {
      bool coalesces = g.across || g.lane_bits >= 5, has_work = (g.across ? 32 : 4) * step << g.lane_bits < g.length;
      if (coalesces && !has_work && g.rows << g.lane_bits >= kEnoughBlocks * kBlockThreads) break;
    }
    const i64 blocks = ceil_div(g.rows, kBlockThreads >> g.lane_bits), stride = step << g.lane_bits;
    i64 chunks = kernel.scans ? 1 : max<i64>(1, min(kEnoughBlocks / blocks, g.length / (16 * stride)));
    g.chunk = max<i64>(1, ceil_div(ceil_div(g.length, chunks), stride)) * stride;
    chunks = max<i64>(1, ceil_div(g.length, g.chunk));
    const Entry entry = !is_narrow(space) ? kWide : g.across ? kNarrow : kVectors;
    if (chunks == 1) return launch_packed(kernel, entry, blocks, 1);
    if (dry) scratch_bytes = max(scratch_bytes, 8 * kernel.folds * g.rows * chunks);
    g.partials = scratch;
    const int count = 63 - __builtin_clzll(kernel.stages);  // the top bit marks their end
    for (g.stage = 0; g.stage < count; g.stage++)
      if (int status = launch_packed(kernel, entry, blocks, kernel.stages >> g.stage & 1 ? chunks : 1)) return status;
    return 0;
  }

  // Dimensions are depth, columns, rows and the batch. Code 0 takes any strides. The others are
  // `kTiles` for each way that the two factors can be contiguous, and need multiples of 8.
  int layout_class(const DeviceKernel& kernel, const Space& space) const {
    const bool left_turned = space.strides[0][0] != size_of(kernel, 0), right_turned = space.strides[1][1] != size_of(kernel, 1);
    if (space.shape[0] % 8 || space.shape[1] % 8 || (left_turned && space.shape[2] % 8) || (space.shape[0] | space.shape[1] | space.shape[2]) >> 30) return -1;
    for (int k = 0; k < space.operands; k++) {
      const i64 size = size_of(kernel, k);
      const int unit = k == 0 ? 2 * left_turned : k == 1 ? !right_turned : 1;
      const bool by_element = size && kernel.accesses[k] == kElement;
      if (by_element && (space.strides[unit][k] != size || (u64)space.data[k] % 16)) return -1;
      f64 span = 0;
      for (int d = 0; d < space.rank && size; d++) {
        span += (space.shape[d] + 256.0) * space.distance(d, k) / size * (d < 3) + (d == 3) * space.distance(d, k) / size;
        if (by_element && d != unit && space.strides[d][k] % max<i64>(8 * size, 16)) return -1;
      }
      if (span >= 0x1p31) return -1;
    }
    return 2 * left_turned + right_turned;
  }

  int launch_tile(const DeviceKernel& kernel, const Space& space, DeviceCode* code) {
    i64 words[4 + 5 * kMaxOperands + 2] = {space.shape[2], space.shape[1], space.shape[0]};
    void* arguments[4 + 6 * kMaxOperands + 2];
    int count = 3;
    for (int k = 0; k < space.operands; k++) {
      if (!kernel.sizes[k]) continue;
      words[count++] = (i64)space.data[k];
      for (int d : {k < 2 ? 0 : 1, k == 1 ? 1 : 2, 3}) words[count++] = space.strides[d][k] / size_of(kernel, k);
    }
    for (int i = 0; i < count; i++) arguments[i] = words + i;  // a 32-bit parameter reads the low half
    for (int i = 0; i < kernel.values; i++) arguments[count + i] = values_ + i;
    for (int i = 0; i < 2; i++) arguments[count + kernel.values + i] = words + count;  // Triton's scratch, which is null
    return launch(code, code ? ceil_div(space.shape[2], code->tile_rows) * ceil_div(space.shape[1], code->tile_cols) * space.shape[3] : 0, 1, arguments);
  }

  // Milliseconds for a few runs, or a negative number.
  f32 time_tile(const DeviceKernel& kernel, const Space& space, DeviceCode* code) {
    Driver::Handle start = nullptr, end = nullptr;
    f32 time = 0;
    bool fine = !launch_tile(kernel, space, code) && OPS_CUDA(cuEventCreate, &start, 0) && OPS_CUDA(cuEventCreate, &end, 0) && OPS_CUDA(cuEventRecord, start, stream);
    for (int i = 0; i < 4 && fine; i++) fine = !launch_tile(kernel, space, code);
    fine = fine && OPS_CUDA(cuEventRecord, end, stream) && OPS_CUDA(cuEventSynchronize, end) && OPS_CUDA(cuEventElapsedTime, &time, start, end);
    for (Driver::Handle event : {start, end}) fine &= !event || OPS_CUDA(cuEventDestroy_v2, event);
    return fine ? time : -1;
  }

  int matmul(const DeviceKernel& kernel, Space& space) {
    space.merge(2, space.rank);  // a batch that shares its right factor is one taller matrix
    if (space.rank == 2 || space.strides[2][1] != 0) space.insert_unit(2);
    if (space.rank == 3) space.insert_unit(3);
    return matmul_merged(kernel, space);
  }

  int matmul_merged(const DeviceKernel& kernel, Space& space) {
    if (space.rank > 4) return for_each_outermost(space, [&] { return matmul_merged(kernel, space); });
    const int layout = layout_class(kernel, space);
    DeviceCode* const general = code_for(kernel, 0);
    if (!general) return kDeviceError;
    auto lacks = [&](DeviceCode* code) { return !__atomic_load_n(&code->image, __ATOMIC_ACQUIRE); };
    DeviceCode* const tiles = general + 1 + layout * kTiles;
    if (layout < 0 || (lacks(tiles) && !compiles)) return lacks(general) ? wanted = general, kNeedsCode : launch_tile(kernel, space, general);

    auto scale = [](i64 size) { return min(7, max(0, 58 - __builtin_clzll(size | 1))); };
    i32& choice = kernel.choices[((layout * 8 + scale(space.shape[0])) * 8 + scale(space.shape[1])) * 8 + scale(space.shape[2] * space.shape[3])];
    int best = __atomic_load_n(&choice, __ATOMIC_RELAXED) - 1, capturing = 0;
    if (best < 0 || best >= kTiles) {
      // Timing runs the kernel again and again, so no output may be an input.
      bool repeatable = (f64)space.count(0, 4) >= 0x1p26;
      for (int out = 2; out < space.operands; out++)
        for (int k = 0; k < out && kernel.sizes[out] < 0; k++) repeatable &= dry || space.data[k] != space.data[out];
      if (repeatable && !OPS_CUDA(cuStreamIsCapturing, stream, &capturing)) return kDeviceError;
      f32 least = 0;
      for (int i = best = 0; i < kTiles && repeatable && !capturing; i++) {
        if (lacks(tiles + i)) return wanted = tiles + i, kNeedsCode;
        if (dry || tiles[i].shared_bytes > gpu.shared_bytes) continue;
        f32 time = time_tile(kernel, space, tiles + i);
        if (time < 0) return kDeviceError;
        if (i == 0 || time < least) least = time, __atomic_store_n(&choice, (best = i) + 1, __ATOMIC_RELAXED);
      }
    }
    return lacks(tiles + best) ? wanted = tiles + best, kNeedsCode : launch_tile(kernel, space, tiles + best);
  }

  HostValue values_[kMaxOperands];
  Launch<kMaxOperands, kMaxOperands> packed_;
};

}  // namespace opsmith
