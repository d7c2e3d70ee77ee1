// Launches a program's steps on a CUDA stream. It waits for the device only to hear of a check.
#pragma once
#include "products.h"
#include "program.h"

namespace opsmith {

class CudaSteps : public Session {
 public:
  using Session::Session;

  enum Pass {
    kMeasuring,  // only finds `scratch_bytes`, and needs no driver
    kPreparing,  // also makes the host's checks, and finds the code
    kLaunching,
  };
  i64 scratch_bytes = 0;

  template <class Flow = NoFlow>
  int run_pass(const Run& run, char* workspace, Pass pass, Flow flow = {}) {
    pass_ = pass;
    return run.execute(*this, workspace, flow);
  }

  int map(Step& s) {
    return start(s, s.space.count(0, s.space.rank),
                 [&](auto& kernel) { return launch_map(kernel, s.space, 0); });
  }

  int reduce(Step& s) {
    const i64 reduced = s.parameters[1], trailing = s.parameters[2];
    return start(s, s.space.count(reduced, s.space.rank),
                 [&](auto& kernel) { return launch_reduce(kernel, s.space, reduced, trailing); });
  }

  int matmul(Step& s) {
    return start(s, s.space.count(1, s.space.rank),
                 [&](auto& kernel) { return launch_matmul(kernel, s.space); });
  }

  // The one routine here is the scatter.
  int routine(Step& s) {
    return start(s, s.space.count(0, s.space.rank), [&](auto& kernel) {
      pass_indexed_axis(s);
      return launch_scatter(kernel, s.space, s.parameters[1]);
    });
  }

  int convolution(Step&) { return kUnknownStep; }
  int correlation(Step&) { return kUnknownStep; }
  int sparse(Step&) { return kUnknownStep; }
  int quantised(Step&) { return kUnknownStep; }
  int grouped(Step&) { return kUnknownStep; }

  int take(Step& s) {
    return start(s, s.space.count(0, s.space.rank), [&](auto& kernel) {
      pass_indexed_axis(s);
      const i64 stride = s.parameters[2];
      return launch_map(kernel, s.space, stride ? stride : 16);
    });
  }

  int attention(Step& s) {
    return start(s, s.space.shape[1] * s.space.count(3, s.space.rank),
                 [&](auto& kernel) { return launch_attention(kernel, s.space); });
  }

  // Takes the steps' status, and returns the call's: the number of a check that failed, if any.
  int finish(int status) {
    if (status_ && !OPS_CUDA(cuStreamSynchronize, stream)) return kDeviceError;
    return status ? status : failed_check();
  }

  // Among the kernels that have ended.
  int failed_check() const { return status_ ? *status_ : 0; }

  // Hears of the checks so far. Later kernels are waited for only if they have their own.
  int wait() {
    const int status = finish(0);
    status_ = nullptr;
    return status;
  }

 protected:
  // Memory on the device, which the next request may reuse.
  virtual char* scratch(i64) { return nullptr; }
  // Adds the variant's code to the kernel's. Only a caller that sets `compiles_` is asked.
  virtual bool compile(const DeviceKernel&, const u8*, int) { return false; }
  bool compiles_ = false;

 private:
  static constexpr int kFixedShared = 8 * kMostThreads;  // that of `shared_slots`

  int fail(const char* reason) {
    refuse(reason);
    return kDeviceError;
  }

  // A step that has no results does nothing.
  template <class Launch> int start(const Step& step, i64 results, Launch launch) {
    if (results == 0) return 0;
    const DeviceKernel& kernel = step.unit<DeviceKernel>(0);
    first_check_ = step.first_check;
    const int status = pass_ == kMeasuring ? 0 : run_prelude(kernel, step.space);
    return status ? status : launch(kernel);
  }

  // Its length and its stride.
  void pass_indexed_axis(const Step& step) {
    for (int i = 0; i < 2; i++) __builtin_memcpy(values_ + i, step.parameters + 1 + i, sizeof(i64));
  }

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

  DeviceCode* known_code(const DeviceKernel& kernel, const u8* variant, int bytes) const {
    DeviceCode* code = __atomic_load_n(&kernel.codes, __ATOMIC_ACQUIRE);
    for (; code; code = code->next) {
      const bool runs = code->oldest <= gpu.architecture && gpu.architecture <= code->newest;
      const bool fits = compiles_ ? code->variant_bytes == bytes : code->variant_bytes <= bytes;
      if (runs && fits && !__builtin_memcmp(code->variant, variant, code->variant_bytes)) break;
    }
    return code;
  }

  bool load(DeviceCode& code) {
    if (gpu.cuda_version / 1000 < code.cuda_major)
      return refuse(
          "this code needs a driver for CUDA 13, which is version 580 or later. Update "
          "the driver, or compile with CUDA 12's NVRTC: pip install 'opsmith[cuda12]'");
    Driver::Lock lock;
    Driver::Handle library;
    if (!code.handle && !(OPS_CUDA(cuLibraryLoadData, &library, code.image, nullptr, nullptr, 0,
                                   nullptr, nullptr, 0) &&
                          OPS_CUDA(cuLibraryGetKernel, &code.handle, library, code.name)))
      return false;
    const int most = code.threads ? code.shared_bytes : gpu.shared_bytes - kFixedShared;
    if (!OPS_CUDA(cuKernelSetAttribute, Driver::kMaxDynamicShared, most, code.handle, gpu.handle))
      return false;
    __atomic_or_fetch(&code.prepared, u64(1) << device, __ATOMIC_RELEASE);
    return true;
  }

  // Null if there is none, and then the session knows why.
  DeviceCode* code_for(const DeviceKernel& kernel, const u8* variant, int bytes) {
    DeviceCode* code = known_code(kernel, variant, bytes);
    if (!code && compiles_ && compile(kernel, variant, bytes))
      code = known_code(kernel, variant, bytes);
    if (!code) refuse("the library has no code for this GPU; build it with --target cuda-sm_XX");
    const bool ready = code && __atomic_load_n(&code->prepared, __ATOMIC_ACQUIRE) >> device & 1;
    return ready || (code && load(*code)) ? code : nullptr;
  }

  int launch(const DeviceCode& code, i64 blocks, int threads, int shared, void** arguments) {
    if (blocks >> 31) return kTooLarge;
    // An older driver cannot capture an overlap in a graph.
    const bool overlaps = gpu.architecture >= 90 && gpu.cuda_version >= 12030;
    static constexpr Driver::LaunchAttribute overlap{Driver::LaunchAttribute::kMayOverlap, {1}};
    const Driver::LaunchConfig config{.grid = {u32(blocks), 1, 1},
                                      .block = {u32(threads), 1, 1},
                                      .shared_bytes = u32(shared),
                                      .stream = stream,
                                      .attributes = &overlap,
                                      .attribute_count = overlaps};
    const bool fine =
        pass_ != kLaunching || OPS_CUDA(cuLaunchKernelEx, &config, code.handle, arguments, nullptr);
    return fine ? 0 : kDeviceError;
  }

  // Returns false if there is not enough.
  bool reserve(i64 bytes, char*& memory) {
    scratch_bytes = max(scratch_bytes, bytes);
    return !bytes || pass_ != kLaunching || (memory = scratch(bytes));
  }

  // Gives the kernel a word to report to, unless a graph is being captured.
  bool watch(LaunchGeometry& g) {
    int capturing = 0;
    if (!status_ && !OPS_CUDA(cuStreamIsCapturing, stream, &capturing)) return false;
    if (!status_ && !capturing && !(status_ = claim_status())) return false;
    g.status = (i32*)status_;
    g.first_check = first_check_;
    return true;
  }

  // Completes the scheduler's argument, and gives `work` the code for these bytes of its variant.
  template <class Work> int with_code(const DeviceKernel& kernel, int variant_bytes, Work work) {
    Scheduler& s = scheduler_;
    LaunchGeometry& g = s.argument.g;
    if (!reserve(s.scratch_bytes, g.partials)) return kNoMemory;
    if (pass_ == kMeasuring) return 0;
    const DeviceCode* code = code_for(kernel, s.variant(), variant_bytes);
    if (!code || (kernel.checks && pass_ == kLaunching && !watch(g))) return kDeviceError;
    __builtin_memcpy((void*)s.values(), values_, sizeof(HostValue) * kernel.values);
    return work(*code);
  }

  int launch_scheduled(const DeviceKernel& kernel) {
    return with_code(kernel, scheduler_.variant_bytes,
                     [&](const DeviceCode& code) { return launch_stages(kernel, code); });
  }

  int launch_stages(const DeviceKernel& kernel, const DeviceCode& code) {
    Scheduler& s = scheduler_;
    LaunchGeometry& g = s.argument.g;
    void* arguments[] = {&s.argument};
    if (g.chunks > 1 && kernel.scans && pass_ == kLaunching &&
        !OPS_CUDA(cuMemsetD8Async, (u64)g.partials, 0, s.scratch_bytes, stream))
      return kDeviceError;
    if (g.chunks == 1 || kernel.scans)
      return launch(code, s.blocks, s.threads(), s.shared_bytes, arguments);
    for (g.stage = 0; kernel.stages >> g.stage > 1; g.stage++) {
      const i64 blocks = kernel.stages >> g.stage & 1 ? s.blocks : g.blocks[0].size;
      if (int status = launch(code, blocks, s.threads(), 0, arguments)) return status;
    }
    return 0;
  }

  // Runs `body` for each position of the dimensions from `rank` on, with those left out.
  template <class Body> static int for_each_outer(Space& space, int rank, Body body) {
    if (space.rank <= rank) return body();
    const int last = --space.rank;
    int status = 0;
    i64 i = 0;
    for (; i < space.shape[last] && !status; i++) {
      status = for_each_outer(space, rank, body);
      for (int k = 0; k < space.operands; k++) space.data[k] += space.strides[last][k];
    }
    for (int k = 0; k < space.operands; k++) space.data[k] -= i * space.strides[last][k];
    space.rank++;
    return status;
  }

  int launch_map(const DeviceKernel& kernel, Space& space, i64 jump) {
    if (pass_ == kMeasuring) return 0;
    space.sort(0, space.rank, space.operands - 1);
    if (space.merge(0, space.rank) == 0) space.insert_unit(0);
    return for_each_outer(space, kSideRank, [&] {
      scheduler_.map(kernel, space, jump, !compiles_);
      return launch_scheduled(kernel);
    });
  }

  int launch_reduce(const DeviceKernel& kernel, Space& space, int reduced, i64 trailing) {
    int inner = space.merge(0, reduced);
    if (inner == 0) space.insert_unit(inner++);
    if (space.merge(inner, space.rank) == inner) space.insert_unit(inner);
    if (inner > kSideRank || space.rank - inner > kSideRank)
      return fail("a reduction has more than six separate dimensions on one side");
    scheduler_.reduce(kernel, space, inner, trailing, gpu.shared_bytes - kFixedShared, !compiles_);
    return launch_scheduled(kernel);
  }

  int launch_scatter(const DeviceKernel& kernel, Space& space, i64 length) {
    int inner = 0;  // the dimensions that the result has too
    for (int d = 0; d < space.rank; d++)
      if (space.strides[d][2]) space.move(d, inner++);
    space.sort(0, inner, 2);
    if ((inner = space.merge(0, inner)) == 0) space.insert_unit(inner++);
    if (space.merge(inner, space.rank) == inner) space.insert_unit(inner);
    if (inner > kSideRank || space.rank - inner > kSideRank)
      return fail("a scatter has more than six separate dimensions on one side");
    scheduler_.scatter(kernel, space, inner);
    LaunchGeometry& g = scheduler_.argument.g;
    if (ceil_log2(length + 2) + kMergeBits * g.rounds > 63) return kTooLarge;
    return with_code(kernel, kGeneralBytes, [&](const DeviceCode& code) {
      void* arguments[] = {&scheduler_.argument};
      int status = 0;
      for (g.stage = 0; g.stage <= g.rounds + 1 && !status; g.stage++) {
        const i64 threads = g.rows * (g.stage > g.rounds ? g.length : 1);
        status = launch(code, ceil_div(threads, kBlockThreads), kBlockThreads, 0, arguments);
      }
      return status;
    });
  }

  // `down` and `across` are what the code's tiles must cover, `count` times.
  int launch_triton(const DeviceKernel& kernel, TritonCall& call, i64 down, i64 across, i64 count) {
    const u8 general[kGeneralBytes] = {call.variant[kStrategy], call.variant[TritonCall::kStage], 0,
                                       1};
    const bool exact = compiles_ || known_code(kernel, call.variant, call.variant_bytes);
    const DeviceCode* code = exact ? code_for(kernel, call.variant, call.variant_bytes)
                                   : code_for(kernel, general, kGeneralBytes);
    if (!code) return kDeviceError;
    const i64 blocks = ceil_div(down, code->tile_rows) * ceil_div(across, code->tile_cols) * count;
    return launch(*code, blocks, code->threads, code->shared_bytes, call.arguments);
  }

  // A built library ships only Triton's.
  bool has_hopper_kernels() const { return compiles_ && gpu.architecture == 90; }

  template <class Call> bool encode_maps(Call& call, const Space& space, int count) {
    for (int k = 0; k < count; k++)
      if (!succeeded("cuTensorMapEncodeTiled", call.encode(*driver, space, k))) return false;
    return true;
  }

  int launch_hopper(const DeviceKernel& kernel, const Space& space, HopperAttentionCall& call) {
    const DeviceCode* code = code_for(kernel, call.variant, kGeneralBytes);
    if (!code || !encode_maps(call, space, 3)) return kDeviceError;
    void* arguments[] = {&call.args};
    const i64 blocks = min<i64>(call.args.items, gpu.processors);
    return launch(*code, blocks, code->threads, code->shared_bytes, arguments);
  }

  int launch_hopper(const DeviceKernel& kernel, const Space& space, HopperCall& call) {
    Space results;
    results.assign(space);
    results.shape[0] = 1;
    results.merge(0, 1);
    results.merge(2, 3);
    for (int d = 0; d < results.rank; d++) results.strides[d][0] = results.strides[d][1] = 0;
    Scheduler& s = scheduler_;
    s.epilogue(kernel, results, call.tile, call.is_k_major);
    if (!encode_maps(call, space, 2)) return kDeviceError;
    return with_code(kernel, s.variant_bytes, [&](const DeviceCode& code) {
      void* arguments[] = {&s.argument, &call.factors};
      return launch(code, call.blocks, code.threads, code.shared_bytes, arguments);
    });
  }

  int launch_matmul(const DeviceKernel& kernel, Space& space) {
    const SplitK split(kernel, space);
    char* partials = nullptr;
    if (!reserve(split.bytes, partials)) return kNoMemory;
    if (pass_ == kMeasuring) return 0;
    space.merge(2, space.rank);  // a batch that shares its right factor is one taller matrix
    if (space.rank == 2 || space.strides[2][1] != 0) space.insert_unit(2);
    if (space.rank == 3) space.insert_unit(3);
    return for_each_outer(space, TritonCall::kMatmulRank, [&] {
      if (HopperCall own;
          has_hopper_kernels() && split.parts == 1 && own.plan(kernel, space, gpu.processors))
        return launch_hopper(kernel, space, own);
      TritonCall call(kTritonMatmul, kernel, space, values_);
      call.choose_tile(kernel, space, split, partials, gpu.processors);
      auto run = [&](TritonCall::Stage stage, i64 parts) {
        call.variant[TritonCall::kStage] = stage;
        return launch_triton(kernel, call, space.shape[2], space.shape[1], space.shape[3] * parts);
      };
      if (split.parts == 1) return run(TritonCall::kWholeK, 1);
      const int status = run(TritonCall::kPartOfK, split.parts);
      return status ? status : run(TritonCall::kSumOfParts, 1);
    });
  }

  int launch_attention(const DeviceKernel& kernel, Space& space) {
    if (pass_ == kMeasuring) return 0;
    space.merge(4, space.rank);
    while (space.rank < TritonCall::kAttentionRank) space.insert_unit(space.rank);
    return for_each_outer(space, TritonCall::kAttentionRank, [&] {
      if (HopperAttentionCall own; has_hopper_kernels() && own.plan(kernel, space, gpu.processors))
        return launch_hopper(kernel, space, own);
      TritonCall call(kTritonAttention, kernel, space, values_);
      call.choose_blocks(space);
      return launch_triton(kernel, call, space.shape[3], space.shape[1],
                           space.count(4, space.rank));
    });
  }

  Pass pass_ = kLaunching;
  int first_check_ = 0;
  volatile i32* status_ = nullptr;
  HostValue values_[kMaxOperands];
  Scheduler scheduler_;
};

}  // namespace opsmith
