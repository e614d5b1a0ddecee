#pragma once

#include "src/cuda/device/rows.cuh"

namespace tessera::cuda {

template <class V, class In, class Grad, class Out, int kWidth, int kCount, bool kInterleaved,
          int kPhase, bool kIsLog>
void softmax(const RowArgs& args) {
  const Tile<V, kWidth, kCount, kInterleaved> tile(args);
  V x[kCount];
  tile.template load<In>(args.input, x);

  V greatest = -prim::infinity<V>(), sum;
  if constexpr (kPhase == kFinish) {
    greatest = tile.field(args.summary, 0);
    sum = tile.field(args.summary, 1);
  } else {
    tile.each([&](int i) { greatest = x[i] > greatest ? x[i] : greatest; });
    greatest = tile.team.reduce(greatest, Greatest());
    sum = tile.template sum<V>([&](int i) {
      const V exponential = relative_exp(x[i], greatest);
      if (!kIsLog) x[i] = exponential;
      return exponential;
    });
    tile.write_summary(greatest, sum);
  }

  if constexpr (kPhase != kSummarize) {
    if (prim::abs(greatest) == prim::infinity<V>()) sum = prim::not_a_number<V>();
    const V factor = kIsLog ? prim::log(sum) : 1 / sum;
    tile.template store_output<Out>([&](int i) {
      if (kIsLog) return x[i] - greatest - factor;
      return (kPhase == kBoth ? x[i] : prim::exp(x[i] - greatest)) * factor;
    });
  }
}

template <class V, class In, class Grad, class Out, int kWidth, int kCount, bool kInterleaved,
          int kPhase, bool kIsLog>
void softmax_backward(const RowArgs& args) {
  const Tile<V, kWidth, kCount, kInterleaved> tile(args);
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
    tile.template store_output<Out>(
        [&](int i) { return kIsLog ? grad[i] - prim::exp(y[i]) * sum : y[i] * (grad[i] - sum); });
  }
}

}  // namespace tessera::cuda
