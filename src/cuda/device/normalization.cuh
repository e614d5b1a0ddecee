#pragma once

#include "src/cuda/device/rows.cuh"

namespace tessera::cuda {

template <class Tile>
auto read_moments(const Tile& tile, const void* summary) {
  return Moments{tile.field(summary, 0), tile.field(summary, 1), tile.field(summary, 2)};
}

template <class V>
V scale_of(const Moments<V>& moments, f64 eps) {
  return 1 / prim::sqrt(moments.squares / moments.count + static_cast<V>(eps));
}

// Deviations from a first estimate of the mean, whose own sum then corrects it.
template <bool kCenters, class Tile, class V, int kCount>
Moments<V> moments_of(const Tile& tile, const V (&x)[kCount]) {
  const V count = tile.part_length();
  if constexpr (kCenters) {
    const V estimate = tile.template sum<V>([&](int i) { return x[i]; }) / count;
    const Pair<V> sums = tile.template sum<Pair<V>>([&](int i) {
      const V deviation = x[i] - estimate;
      return Pair<V>{deviation, deviation * deviation};
    });
    if (count == 0) return {};
    const V error = estimate - estimate == 0 ? sums.first / count : 0;
    return {count, estimate + error, prim::max<V>(sums.second - error * sums.first, 0)};
  } else {
    return {count, 0, tile.template sum<V>([&](int i) { return x[i] * x[i]; })};
  }
}

template <class V, class In, class Grad, class Out, int kWidth, int kCount, bool kInterleaved,
          int kDenseTeam, int kPhase, bool kCenters>
void normalize(const RowArgs& args) {
  const Tile<V, kWidth, kCount, kInterleaved, kDenseTeam> tile(args);
  V x[kCount];
  tile.template load<In>(args.input, x);

  Moments<V> moments;
  if constexpr (kPhase == kFinish) {
    moments = read_moments(tile, args.summary);
  } else {
    moments = moments_of<kCenters>(tile, x);
    tile.write_summary(moments.count, moments.mean, moments.squares);
  }

  if constexpr (kPhase != kSummarize) {
    const V scale = scale_of(moments, args.eps);
    tile.each([&](int i) { x[i] = (x[i] - moments.mean) * scale; });
    V column[kCount];
    if (args.weight) {
      tile.load(static_cast<const V*>(args.weight), 1, column);
      tile.each([&](int i) { x[i] *= column[i]; });
    }
    if (args.bias) {
      tile.load(static_cast<const V*>(args.bias), 1, column);
      tile.each([&](int i) { x[i] += column[i]; });
    }
    tile.template store_output<Out>([&](int i) { return x[i]; });
  }
}

// The parameters' gradients are summed in registers over the rows of a team, in the same pass.
template <class V, class In, class Grad, class Out, int kWidth, int kCount, bool kInterleaved,
          int kDenseTeam, int kPhase, bool kCenters>
void normalize_backward(const RowArgs& args) {
  Tile<V, kWidth, kCount, kInterleaved, kDenseTeam> tile(args);
  V weight_sums[kCount] = {}, bias_sums[kCount] = {};
  for (int turn = 0; turn < args.rows_of_team; ++turn) {
    tile.turn_to(turn);
    V z[kCount], h[kCount];
    tile.template load<In>(args.input, z);
    tile.template load<Grad>(args.grad, h);
    const Moments<V> moments = read_moments(tile, args.moments);
    const V scale = scale_of(moments, args.eps);
    tile.each([&](int i) {
      z[i] = (z[i] - moments.mean) * scale;
      weight_sums[i] += h[i] * z[i];
      bias_sums[i] += h[i];
    });
    if (args.weight) {
      V weight[kCount];
      tile.load(static_cast<const V*>(args.weight), 1, weight);
      tile.each([&](int i) { h[i] *= weight[i]; });
    }

    Pair<V> sums;
    if constexpr (kPhase == kFinish) {
      sums = {tile.field(args.summary, 0), tile.field(args.summary, 1)};
    } else {
      sums = tile.template sum<Pair<V>>([&](int i) { return Pair<V>{h[i], h[i] * z[i]}; });
      tile.write_summary(sums.first, sums.second);
    }
    if constexpr (kPhase != kSummarize) {
      const V shift = kCenters ? sums.first / moments.count : 0,
              slope = sums.second / moments.count;
      tile.template store_output<Out>([&](int i) { return (h[i] - shift - z[i] * slope) * scale; });
    }
  }

  if constexpr (kPhase != kSummarize) {
    tile.turn_to(0);
    const auto store = [&](void* sums, const V(&values)[kCount]) {
      if (!sums) return;
      tile.store(static_cast<V*>(sums) + tile.group * args.length, 1,
                 [&](int i) { return values[i]; });
    };
    store(args.weight_sums, weight_sums);
    store(args.bias_sums, bias_sums);
  }
}

}  // namespace tessera::cuda
