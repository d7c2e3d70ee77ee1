// The numbers that Python and C++ share. native_tables.py reads this file.
#pragma once

namespace opsmith {

enum StepKind {
  kMap = 0,
  kReduce = 1,
  kMatmul = 2,
  kTake = 3,
  kAttention = 4,
  kRoutine = 5,
  kConvolution = 6,
  kCorrelation = 7,
  kQuantised = 8,
  kGrouped = 9,
  kSparse = 10,
  kChain = 11,
};

// The steps that run no kernel, with their words. They are numbered apart from StepKind's, and
// have bits in OPSMITH_STEPS too. A jump's target is given in words and in steps, from its end.
enum ControlKind {
  kEvaluate = 16,  // the first register to set, and two lists of instructions
  kRequire = 17,   // a register that must be zero, and the status if it is not
  kRead = 18,      // the register to set, the one with an address, and the scalar's bytes
  kAllocate = 19,  // the register to set, a slot's number, and the register with its bytes
  kBranch = 20,    // a register, and the target if that is not positive
  kLoop = 21,      // registers for the counter, the count and whether to go on, and the target
  // Only a procedure's program has these.
  kMove = 22,     // the register to set, and its source
  kScalars = 23,  // a register with a CPU's kernel, a count, and registers with its operands
  kShare = 24,    // a slot, and the one whose memory it holds from now on
  kCall = 25,     // which call of Python, counts of registers and of slots, and then those
  kWait = 26,     // until the kernels so far have made their checks
};

// Each sets the next register from two operands.
enum Instruction {
  kConstant = 0,
  kAdd = 1,
  kMultiply = 2,
  kFloorDivide = 3,
  kMax = 4,
  kTable = 5,
  kAddressOf = 6,
  kWeight = 7,
};

// A status is 0, one of these, or the number (from 1) of one of the program's own errors.
enum Fault {
  kNoMemory = -1,
  kOtherShapes = -2,  // the program was traced for others
  kTooLarge = -3,
  kStopped = -4,
  kDeviceError = -5,
  kUnknownStep = -6,
  kOutputRefused = -7,  // the caller of `run_program` knows why
  kUnfit = -16,         // less the index of its reason among the errors
};

// The code of an argument from Python is its dtype's index in `dtypes.ALL` plus its form. With no
// dimensions, kColumn marks an ndarray, or True.
enum Code : unsigned char {
  kArray = 0x00,
  kZeroDim = 0x10,
  kNumber = 0x20,
  kColumn = 0x40,
  kOnGpu = 0x80,
  kDTypeBits = 0x0f,
  kAbsent = 0xfe,
  kStatic = 0xff,
};

// The parts of a guard. frontend/capture/guards.py says what each means.
namespace guard_words {
enum GuardStep { kSelf, kAttribute, kItem, kDescriptor, kApply };
enum GuardTest { kAny, kIs, kType, kEquals, kContent, kAlias, kNoAlias, kOperand };
enum GuardParent { kFromRoot = -1, kFromArguments = -2 };
}  // namespace guard_words

// What a procedure may assume of an operand.
enum OperandFlag {
  kWritable = 1,
  kInCOrder = 2,
  kHasRows = 4,  // the elements along its last dimension are adjacent
  kOrder = 8,    // from here up, a number for the order of its strides, or 0 for C order
};

// In a built library's signatures, in place of a rank.
enum AnyRank {
  kAnyRank = -1,
  kHasDims = -2,
};

constexpr int kConvolutionAxes = 3;

}  // namespace opsmith
