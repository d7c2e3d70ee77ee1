// Runs a procedure, for the extension and for built libraries alike: its blocks of memory, its
// steps and its parallel loops. runtime/frame.h is the contract with the generated code.
#pragma once
#include "allocation.h"
#include "cpu_steps.h"
#include "dtypes.h"
#include "frame.h"

namespace opsmith {

// Work on fewer than these is over too soon to be worth letting go of the GIL.
constexpr i64 kFewElements = 4096;

// The layout that the code may assume, as `OperandFlag` bits.
inline int layout_flags(const Array& x) {
  if (x.is_contiguous()) return kInCOrder | kHasRows;
  return x.shape[x.rank - 1] == 1 || x.strides[x.rank - 1] == x.size ? kHasRows : 0;
}

// Writes an operand's part of `Frame::words`, and returns its end.
inline i64* write_operand(const Array& x, i64* at) {
  *at++ = (i64)x.data;
  for (int d = 0; d < x.rank; d++) at[d] = x.shape[d], at[x.rank + d] = x.strides[d];
  return at + 2 * x.rank;
}

// What a block of this size takes, with its header.
constexpr i64 whole_bytes(i64 bytes) { return aligned(sizeof(Block)) + aligned(bytes); }

// One of the arrays that a procedure hands to `Frame::call`.
struct Handed : Array {
  Block* block;  // null for a scalar
  int dtype;

  static Handed read(const i64*& at) {
    const int dtype = at[2], rank = at[3];
    const Array array{(char*)at[1], rank, kDTypes[dtype].bits / 8, at + 4, at + 4 + rank};
    const Handed handed{array, (Block*)at[0], dtype};
    at += 4 + 2 * rank;
    return handed;
  }
};

// One thread's part in a call. All of the call's threads share a `Caller`, which has:
//
//   Worker                          a Host for one thread of a parallel loop, with its own scratch
//   allocate(bytes)                 static; memory at a multiple of 64 bytes, or null
//   advise(memory, bytes)           static; told of each large block of zeros
//   free(block)                     static; for a block that nothing refers to any more
//   before_long_work()              where Python lets go of the GIL
//   poll()                          kStopped if the call must end, and else 0
//   load(index)                     as in `Frame`
//   call(index, words, results)     likewise
template <class Caller> class ProcedureThread : Frame {
 public:
  ProcedureThread(Caller& caller, Host& host, const i64* words, Block* operands,
                  const void* const* table)
      : Frame{words,         operands,  table,     host.threads, new_block,     new_zeros,
              release_block, run_words, load_unit, call_caller,  spread_chunks, poll_caller},
        caller_(caller),
        host_(&host) {}

  int run(Procedure procedure) { return procedure(this); }

  static void release_block(Block* block) {
    if (__atomic_sub_fetch(&block->references, 1, __ATOMIC_ACQ_REL)) return;
    if (block->bytes == kIsList) release_contents(*(const List*)block->data);
    Caller::free(block);
  }

 private:
  static void release_contents(const List& list) {
    for (i64 k = 0; k < list.size * list.references; k++) {
      const char* const item = list.items + k / list.references * list.item_bytes;
      if (Block* held = ((Block* const*)item)[k % list.references]) release_block(held);
    }
    if (list.storage) release_block(list.storage);
    if (list.table) release_block(list.table);
  }

  static ProcedureThread& of(Frame* frame) { return *static_cast<ProcedureThread*>(frame); }

  static Block* headed(void* memory, i64 bytes) {
    if (!memory) return nullptr;
    char* const data = (char*)(((size_t)memory + sizeof(Block) + 63) & ~size_t(63));
    return &(*(Block*)memory = {1, bytes, data, nullptr});
  }

  static bool is_too_large(i64 bytes) { return (u64)bytes > ~size_t() / 2; }

  static Block* new_block(i64 bytes) {
    if (is_too_large(bytes)) return nullptr;
    return headed(Caller::allocate(whole_bytes(bytes)), bytes);
  }

  // The system gives large blocks as pages of zeros, which take no memory until they are written.
  static Block* new_zeros(i64 bytes) {
    void* memory = is_too_large(bytes) ? nullptr : allocate_cleared(sizeof(Block) + 64 + bytes);
    if (memory) Caller::advise(memory, bytes);
    return headed(memory, kNotReused);
  }

  // The other kinds have loops that their spaces leave out, such as a convolution's taps.
  static bool may_be_long(const Step& step) {
    f64 count = 1;
    for (int d = 0; d < step.space.rank; d++) count *= max<i64>(step.space.shape[d], 1);
    const i64 kind = step.kind;
    return count >= kFewElements || !(kind == kMap || kind == kReduce || kind == kMatmul ||
                                      kind == kTake || kind == kRoutine);
  }

  static int run_words(Frame* frame, const i64* at) {
    Space space;
    Step step{space};
    step.read(at, [](i64 value) { return value; });
    if (may_be_long(step)) of(frame).caller_.before_long_work();
    CpuSteps steps{*of(frame).host_};
    const int status = run_step(steps, step);
    return steps.host.stopped ? kStopped : step.status(status);
  }

  static int load_unit(Frame* frame, int index) { return of(frame).caller_.load(index); }

  static int call_caller(Frame* frame, int index, const i64* words, i64* results) {
    return of(frame).caller_.call(index, words, results);
  }

  static int poll_caller(Frame* frame) { return of(frame).caller_.poll(); }

  static int spread_chunks(Frame* frame, Chunk chunk, const void* context, i64 chunks, f64 cost) {
    const struct Job {
      const ProcedureThread& parent;
      Chunk chunk;
      const void* context;
    } job{of(frame), chunk, context};
    auto work = [](const void* given, i64 begin, i64 end, int) {
      const Job& job = *(const Job*)given;
      typename Caller::Worker host;
      ProcedureThread own = job.parent;
      own.host_ = &host;
      own.threads = 1;
      for (int status; begin < end; begin++)
        if ((status = job.chunk(job.context, &own, begin))) return status;
      return 0;
    };
    of(frame).caller_.before_long_work();
    Host& host = *of(frame).host_;
    return host.run(work, &job, chunks, cost, host.threads_for(cost));
  }

  Caller& caller_;
  Host* host_;
};

}  // namespace opsmith
