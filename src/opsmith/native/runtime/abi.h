// The contract between generated kernels and the runtime that drives them.
#pragma once

// A built library defines `opsmith` as a name of its own for each instruction set.
#define OPSMITH_PASTE(a, b) a##b
#define OPSMITH_JOIN(a, b) OPSMITH_PASTE(a, b)

namespace opsmith {

using i8 = signed char;
using i16 = short;
using i32 = int;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
#if defined(__INT64_TYPE__)
using i64 = __INT64_TYPE__;
using u64 = __UINT64_TYPE__;
#else  // NVRTC
using i64 = long long;
using u64 = unsigned long long;
#endif
using f32 = float;
using f64 = double;

// Storage types that differ from the type they are computed in.
struct Bool {
  u8 bits;
};
struct Half {
  u16 bits;
};
struct BFloat {
  u16 bits;
};
template <class T> struct Complex {
  T real, imag;
};

// A microcontroller's library has only as much room for these as its steps take.
#ifndef OPSMITH_RANK
#define OPSMITH_RANK 64
#define OPSMITH_OPERANDS 64
#endif
constexpr int kMaxRank = OPSMITH_RANK, kMaxOperands = OPSMITH_OPERANDS;

// 0 in code that is compiled for a processor where prefetches do not pay. Even the test costs.
#ifndef OPSMITH_PREFETCHES
#define OPSMITH_PREFETCHES 1
#endif

// What a generated loop works on: `rows` runs of `cols` adjacent elements, at any alignment. The
// runtime copies an operand of another layout through a buffer.
struct Tile {
  i64 rows, cols;
  char* const* data;       // for each operand, inputs first
  const i64* row_strides;  // in bytes
  bool nontemporal;        // the outputs are aligned, and too large to cache
  i64 first = 0;           // in a sweep, the tile's first position on the reduced axes
  bool continues = false;  // a sweep across resumes from the stored accumulators
  bool prefetches = true;  // the loop prefetches what lies 2 kB on
  i64 prefetch_rows = 0;   // a sweep across prefetches this many rows ahead
  // For each of a reduction's arrays, what a sweep along should prefetch, if anything.
  char* const* upcoming = nullptr;
};

// Returns 0, or the number (from 1) of the check that failed.
using Loop = int (*)(const Tile*);

enum Access : u8 {
  kElement,  // one value for each element of the tile
  kRow,      // one value for each row
  kScalar,   // one value for the whole call
};

struct KernelArg {
  u8 size;  // of an element, in bytes
  Access access;
};

struct Kernel {
  Loop loop;
  const KernelArg* args;
  int inputs, outputs;
  int lanes;
  int cost;  // vector instructions for `lanes` elements, roughly
  // The same work, for long rows along which its kRow operands are broadcast.
  const Kernel* by_rows = nullptr;
  static constexpr int kLongRow = 32;
};

// An elementwise pass over a reduction's kept positions, if `kernel.loop` is set.
struct KeptPass {
  Kernel kernel;
  const u8* operands;
};

// A sweep's `along` loop may take this many rows at a time, and store a result for each.
constexpr int kRowGroup = 4;

// One pass of a reduction kernel over the reduced axes. The last `folds` outputs are accumulators,
// one for each kept position. A loop that the declared shapes rule out is null.
struct Sweep {
  Kernel along;        // an inner reduction: columns are reduced, and rows are kept
  Kernel across;       // an outer reduction: rows are reduced, and columns are kept
  Kernel combine;      // elementwise: two sets of accumulators in, one out
  const u8* operands;  // indices into the arrays, then the accumulators, then the stashes
  int folds;
  KeptPass prepare;   // works out what the sweep needs once for each kept position
  bool searches;      // some fold finds an index, as argmax does
  int max_short_row;  // `along` takes rows up to this long several at a time

  // An accumulator restarts after this many steps, which bounds a sum's error.
  static constexpr int kSteps = 8;
};

struct Reduction {
  const Sweep* sweeps;
  int sweep_count;
  KeptPass finish;
  const u8* sizes;  // of an element, for every index that `operands` may hold
  u64 swept;  // a bit for each array that has a reduced axis; an empty one's strides do not say
  int accumulators, stashes;
  bool scans;          // accumulators carry from each block into the next
  bool nests;          // it keeps no axis, and may reduce rows first and then their results
  bool finds_extreme;  // the second and last sweep searches for the one result of the first
  u64 exponent;        // the mask of that result's exponent bits, if it is a float
  // The last arrays that are sums over the kept positions. The last sweep adds to partial ones,
  // which its `combine` joins.
  int column_sums;
};

// A constant B is prepacked in panels whose accumulators take this many bytes of a row, for every
// instruction set.
constexpr int kPackedBytes = 64;

// Memory that a later GEMM call needs. The microkernel prefetches a burst of it every `interval`
// steps of K, so that it arrives during this call.
struct PrefetchQueue {
  static constexpr int kMaxRegions = 4;
  struct Region {
    const char* row;
    i64 bytes, step, rows;
  } regions[kMaxRegions + 1], *region;  // taken in order, up to one of no rows
  i64 interval, burst_bytes;            // the interval is a multiple of 4
  i64 offset;                           // of the next burst in `region->row`
};

// C = A B or C += A B, with C of m x n. Rows of A and C are contiguous, and strides are in bytes.
struct GemmArgs {
  const char *a, *b;
  char* c;
  i64 a_stride, b_stride, b_panel_stride;
  i64 b_vector_stride;  // within a panel, for vectors of kPackedBytes; narrower ones are adjacent
  i64 c_stride;
  i64 m, n, k;  // `k` counts steps, but for `pack_b` elements
  bool accumulate;
  PrefetchQueue* prefetch = nullptr;
  char* packed_b = nullptr;   // room for one micro-panel, if `multiply_in_place` is to pack B
  int n_padding = 0;          // last columns that only fill a vector, and are not stored
  bool prefetches_b = false;  // `dots` prefetches B's next columns, which follow on in memory
};

// Instructions that only some processors of an instruction set have.
enum Feature {
  kNoFeature = 0,
  kVnni256 = 1,
  kVnni512 = 2,
  kDotProd = 4,
  kBFloat512 = 8,
  kArmBFloat = 16,
};

// The GEMM microkernels for one accumulator type and one storage type of B, as the drivers of
// matmul, convolution and attention know them. Those that are "in place" or "prepacked" read B in
// its storage type, and the others in the accumulators'.
//
// With a `group` above 1, nothing is widened. That many adjacent elements of K fill one lane of A
// or of B, and are one step of K. `b_size` is then a lane's, and zeros fill A's last lane.
struct Gemm {
  int acc_size, b_size, lanes, nr;
  static constexpr int kMR = 6;
  static constexpr int kGemvK = 8;  // the K at which `multiply_in_place` has loops for M up to 3
  static constexpr int kTinyK = 4;  // up to this K, `multiply` keeps a narrow B in registers
  // B is micro-panels of K x NR.
  void (*multiply)(const GemmArgs&), (*multiply_in_place)(const GemmArgs&);
  // B is transposed: N contiguous columns, `b_stride` apart.
  void (*dots)(const GemmArgs&), (*dots_in_place)(const GemmArgs&);
  // Packs `b`, whose rows are contiguous, into micro-panels at `c`.
  void (*pack_b)(const GemmArgs&);
  void (*widen[3])(char* to, const char* from, i64 count);  // from each Storage before kPlain
  void (*multiply_prepacked)(const GemmArgs&);
  void (*add)(char* to, const char* from, i64 count);  // joins split-K results, in whole vectors
  int group = 1;
  void (*narrow)(char* to, const char* from, i64 count);  // from the accumulators' type to A's
  Feature needs = kNoFeature;
  const Gemm* fallback;  // for a processor that lacks it

  constexpr int a_element() const { return acc_size >> (group >> 1); }  // in bytes
  constexpr int b_element() const { return b_size >> (group >> 1); }
  constexpr i64 steps(i64 elements) const { return (elements + group - 1) >> (group >> 1); }
};

// kNarrow is B's storage type, where that is narrower than the accumulators'.
enum Storage : u8 { kFloat16, kBFloat16, kNarrow, kPlain, kPrepacked };

// The GEMM microkernels for weights of 8 or 4 bits. For each group of K, a micro-panel holds a
// bfloat16 scale for each column, and then lines of 64 bytes in VNNI's layout: 4 steps of K for
// each column. With 4 bits, the high nibbles are the next 4 steps. Weights are unsigned, with the
// zero point in the middle of their range. Affine ones, which a file gave, have float32 scales and
// then float32 zero points instead.
struct Quantised {
  static constexpr int kNR = 16, kGroup = 32;
  static constexpr int packed_group_bytes(int bits, bool is_affine = false) {
    return kNR * ((is_affine ? 8 : 2) + kGroup * bits / 8);
  }

  struct Microkernels {
    int a_group_bytes, mr;  // the bytes are those of one group in a quantised row of A
    void (*quantise)(char* to, const char* from, i64 groups);
    void (*multiply)(const GemmArgs&);
  };
  int group_bytes, a_size;
  Feature needs;
  Microkernels plain, with_dot_product;
};

// The epilogue's first input is the accumulators.
struct Matmul {
  Kernel epilogue;
  Storage a, b;
  bool only_stores;  // the epilogue copies them, and does nothing else
};

// Adjacent windows in one line of a depthwise convolution.
struct DepthwiseArgs {
  static constexpr int kWindows = 7;  // that are computed at a time
  // Whether the microkernel can take a row of this many taps as one, and read each pixel once.
  static constexpr bool slides(i64 taps, i64 stride) {
    return taps == 3 ? stride <= 2 : stride == 1 && (taps == 5 || taps == 7);
  }
  struct Tap {
    i64 image, weight;  // offsets in bytes, for the first window
    i64 position;       // of that pixel in its line; those outside `width` are padding
  };
  const Tap* taps;
  i64 tap_count, row_taps;  // each of `taps` starts this many
  i64 windows, channels, stride, width;
  const char *image, *weights;  // the weights are micro-panels of kPackedBytes
  char* acc;
  i64 pixel_stride, panel_stride, acc_stride;
  PrefetchQueue* prefetch;  // its `burst_bytes` is for one vector of kWindows
};

// Lines of windows, over the planes of planes.h, in which a tap's pixels are adjacent.
struct PlanarArgs {
  const i64* taps;  // for each k, the offset of the first window's pixel
  i64 k, lines, windows, outputs;
  const char *image, *weights;  // the weights are one micro-panel
  char* acc;                    // a row for each output, with room for one more vector
  i64 line_stride, acc_stride;
};

// Direct convolution, where a GEMM would be too thin: it is depthwise, or its N or K is small.
struct DirectConv {
  static constexpr int kSmallK = 32;
  void (*depthwise)(const DepthwiseArgs&);
  void (*planar)(const PlanarArgs&);  // null for an image of a narrower type than the accumulators
  int image_size;                     // of an element
};

// F(4x4, 3x3): a tile of 6 x 6 pixels gives 4 x 4 outputs with 36 multiplies in place of 144.
struct Winograd {
  static constexpr int kIn = 6, kOut = 4;
  // From a tile's pixels, to 36 rows of channels that are `stride` apart.
  void (*transform_input)(const char* const* pixels, char* to, i64 stride, i64 channels);
  // From 36 such rows after their GEMMs, to 16 of outputs. Both have room for whole vectors.
  void (*transform_output)(const char* from, i64 stride, char* to, i64 to_stride, i64 channels);
};

// A strip of attention's scores. Each row has room for whole vectors. The first sees `visible`
// columns, and each later one sees one more, up to `cols`, which makes a causal mask.
struct Scores {
  char* data;
  const char* mask;
  i64 stride, mask_stride, rows, cols, visible;
  f64 scale;
  char* factors;  // for each row, what is still to multiply it by
  bool narrows;   // each row becomes bfloat16, from its start
};

struct Attention {
  void (*softmax)(const Scores&);
  void (*normalise)(const Scores&, char* to, i64 to_stride);
  f64 scale;
  int mask_size;  // of an element, or 0 if there is no mask
  bool causal;
};

// The loops of a sparse product, for one way to combine and one pair of storage types.
struct Sparse {
  enum Combine { kSum, kMean, kCopy, kMax, kArgMax };
  struct Entry {
    i64 source;
    union {
      f32 single;
      f64 wide;
    } weight;
  };
  // In CSR form, from an axis of `size` positions to one of `count`.
  struct Matrix {
    i64 size, count;
    const i64* starts;
    const Entry* entries;
  };
  // Elements of a copy's row that follow on in the old row too. A source of -1 stands for zeros.
  struct Segment {
    i64 source, length;
  };
  struct Args {
    char *source, *source_end, *result;
    Matrix rows, cols;  // `cols` has no entries if only the rows change
    i64 inner;
    bool has_one_axis;
    i64 buffer_bytes, capacity;
    char* schedule;           // of the columns' permutations, if `plan` made one
    const Segment* segments;  // or these, up to one of no length
    bool has_windows;         // or each column pools a long run of adjacent ones
  };
  bool (*plan)(const Matrix& cols, i64 inner, char* schedule, i64 capacity);
  void (*run)(const Args&, i64 begin, i64 end, char* scratch);
  int lanes, lane_size, source_size;
  bool copies, pools;
};

// A microcontroller's kernel. Each loop takes a tile of one column.
struct OneLane {
  const struct Pass {
    Loop loop;
    const u8* operands;  // indices into the arrays, and then the accumulators
    u8 count;
    bool sweeps;  // it runs over the folded loops
  }* passes;
  int count;
};

struct Dot {
  void (*add)(char* total, const char* a, int a_step, const char* b, int b_step, int count);
  u8 left_size, right_size;
};

// Layers that a microcontroller runs one line of an image at a time. Each entry of the schedule is
// a stage's number, from 1, and then the addresses of its lines. A 0 ends it.
struct Chain {
  // The low bits of an address. The others count `unit` bytes in the first two, and else lines.
  enum Area { kScratch, kConstants, kOutput, kInputs };
  static constexpr int kAreaBits = 3, kMaxLines = 34;
  struct Stage;
  struct Call {
    const Stage* stage;
    const char* constants;
    int channel_stride, pixel_stride;  // of the input that it copies
    char* lines[kMaxLines];            // the result, the operands, and any room for packed A
  };
  struct Stage {
    void (*run)(const Call&);
    int constants;                    // their offset
    int before, size, after;          // the bytes of padding, of the result, and of padding again
    int width, channels, pitches[2];  // the elements from one pixel of an operand to the next
    int zero;
    u8 lines;
    i8 fill, source;  // which input it copies, or -1
  };
  const Stage* stages;
  int unit, schedule;  // the second is an offset in the constants
};

// A run of elements of each operand, at any strides.
struct Line {
  i64 count;
  char* data[3];
  i64 strides[3];
  i64 length, stride;  // of the axis that the routine indexes itself
  char* scratch;
};

// A kernel that is written by hand, and works on one line at a time.
struct Routine {
  int (*run)(const Line&);
  enum Order : u8 {
    kWholeLines,  // a line is the whole innermost dimension, and lines are independent
    kAnyOrder,
    kInOrder,  // elements that go to one place must come in C order
  } order;
  int cost;     // cycles for one element, roughly
  int scratch;  // bytes for one element
};

}  // namespace opsmith
