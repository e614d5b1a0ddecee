#pragma once

#include "src/cuda/device/rows.cuh"

namespace tessera::cuda {

// These pass over NaN.
inline f32 greater_number(f32 a, f32 b) { return fmaxf(a, b); }
inline f64 greater_number(f64 a, f64 b) { return fmax(a, b); }

template <class V, class In, class Grad, class Out, int kWidth, int kCount, bool kInterleaved,
          int kDenseTeam, int kPhase, bool kIsLog>
void softmax(const RowArgs& args) {
  const Tile<V, kWidth, kCount, kInterleaved, kDenseTeam> tile(args);
  V x[kCount];
  tile.template load<In>(args.input, x);

  V greatest = -prim::infinity<V>(), sum;
  if constexpr (kPhase == kFinish) {
    greatest = tile.field(args.summary, 0);
    sum = tile.field(args.summary, 1);
  } else {
    tile.each([&](int i) { greatest = greater_number(greatest, x[i]); });
    greatest = tile.team.reduce(greatest, Greatest());
    sum = tile.template sum<V>([&](int i) {
      if (kPhase == kBoth && !kIsLog) return x[i] = relative_exp<Out>(x[i], greatest);
      return relative_exp<In>(x[i], greatest);
    });
    tile.write_summary(greatest, sum);
  }

  if constexpr (kPhase != kSummarize) {
    if (prim::abs(greatest) == prim::infinity<V>()) sum = prim::not_a_number<V>();
    const V factor = kIsLog ? prim::log(sum) : 1 / sum;
    tile.template store_output<Out>([&](int i) {
      if (kIsLog) return x[i] - greatest - factor;
      return (kPhase == kBoth ? x[i] : exp_for<Out>(x[i] - greatest)) * factor;
    });
  }
}

template <class V, class In, class Grad, class Out, int kWidth, int kCount, bool kInterleaved,
          int kDenseTeam, int kPhase, bool kIsLog>
void softmax_backward(const RowArgs& args) {
  const Tile<V, kWidth, kCount, kInterleaved, kDenseTeam> tile(args);
  V y[kCount] = {}, grad[kCount];
  if constexpr (kPhase != kSummarize || !kIsLog) tile.template load<In>(args.input, y);
  tile.template load<Grad>(args.grad, grad);

  V sum;
  if constexpr (kPhase == kFinish) {
    sum = tile.field(args.summary, 0);
  } else {
    sum = tile.template sum<V>([&](int i) { return kIsLog ? grad[i] : grad[i] * y[i]; });
    tile.write_summary(sum);
  }

  if constexpr (kPhase != kSummarize) {
    tile.template store_output<Out>([&](int i) {
      return kIsLog ? grad[i] - exp_for<Out>(y[i]) * sum : y[i] * (grad[i] - sum);
    });
  }
}

}  // namespace tessera::cuda
