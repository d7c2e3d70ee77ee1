// Runs a program's steps on the CPU, each through its driver.
#pragma once
#include "attend.h"
#include "convolve.h"
#include "correlate.h"
#include "grouped.h"
#include "lines.h"
#include "map.h"
#include "matmul.h"
#include "program.h"
#include "quantised_matmul.h"
#include "reduce.h"
#include "short_row.h"
#include "sparse.h"
#include "take.h"

namespace opsmith {

struct CpuSteps {
  Host& host;
  // A dry run: the host refuses all scratch memory, and so learns how much each step asks for.
  bool dry = false;

  int map(Step& s) { return dry ? 0 : Map::run(s.unit<Kernel>(0), s.space, host); }

  int reduce(Step& s) {
    if (ShortRow row(s.unit<Reduction>(0), s.space, s.parameters[1]); row.is_possible())
      return dry ? 0 : row.run();
    return unless_dry(Reduce::run(s.unit<Reduction>(0), s.space, s.parameters[1], host));
  }

  int matmul(Step& s) {
    return unless_dry(Multiply::run(s.unit<Matmul>(0), s.unit<Gemm>(1), s.space, host));
  }

  int quantised(Step& s) {
    return unless_dry(
        MultiplyQuantised::run(s.unit<Matmul>(0), s.unit<Quantised>(1), s.space, host));
  }

  int grouped(Step& s) {
    const auto multiply = [&](Space& space) {
      if (host.stopped) return int(kStopped);
      return s.parameters[2]
                 ? MultiplyQuantised::run(s.unit<Matmul>(0), s.unit<Quantised>(1), space, host)
                 : Multiply::run(s.unit<Matmul>(0), s.unit<Gemm>(1), space, host);
    };
    return dry ? Grouped(s.space).try_each_length(multiply) : Grouped(s.space).run(multiply);
  }

  int take(Step& s) {
    const i64* own = s.parameters;
    return dry ? 0 : Take::run(s.space, own[0], own[1], own[2], own[3], own + 4, host);
  }

  int attention(Step& s) {
    return unless_dry(
        Attend::run({s.unit<Attention>(0), s.unit<Gemm>(1), s.unit<Gemm>(2)}, s.space, host));
  }

  int routine(Step& s) {
    const Routine& routine = s.unit<Routine>(0);
    if (dry && !routine.scratch) return 0;
    return unless_dry(Lines::run(routine, s.space, s.parameters[1], s.parameters[2], host));
  }

  int sparse(Step& s) {
    return unless_dry(
        SparseProduct::run(s.unit<Sparse>(0), s.words<SparseProduct::Axes>(1), s.space, host));
  }

  int convolution(Step& s) {
    const Convolve::Units units{s.unit<Matmul>(0), runnable(s.unit<Gemm>(1)),
                                (const DirectConv*)s.parameters[2],
                                (const Winograd*)s.parameters[3]};
    return unless_dry(Convolve::run(units, s.words<Convolve::Sizes>(4), s.space, host));
  }

  int correlation(Step& s) {
    return unless_dry(Correlate::run(s.unit<Gemm>(0), (const DirectConv*)s.parameters[1],
                                     s.words<Geometry>(2), s.space, host));
  }

  int unless_dry(int status) const { return dry ? 0 : status; }
};

}  // namespace opsmith
