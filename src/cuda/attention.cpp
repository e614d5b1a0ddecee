#include "src/array/kernels/attention.h"

#include <algorithm>
#include <limits>

#include "src/array/elementwise.h"
#include "src/array/kernels/matmul.h"
#include "src/array/kernels/softmax.h"
#include "src/cuda/fused_attention.h"

// Where the fused kernels do not apply, attention is matrix products and generated kernels. It
// takes a band of query rows at a time, which bounds its memory and skips most of the scores that
// causality hides.
namespace tessera::cuda {
namespace {

using expr::Exprs;
using kernels::Attention;
using std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kMostScores = int64_t{1} << 26;
constexpr int64_t kCausalBand = 256;

// [batch, heads, m, k] times [batch, heads, k, n], in the accumulator's dtype.
Array multiply(const Array& a, const Array& b, double scale = 1) {
  const int64_t count = a.size(0) * a.size(1);
  const auto flat = [&](const Array& x) { return reshape(x, {count, x.size(2), x.size(3)}); };
  Array out({a.size(0), a.size(1), a.size(2), b.size(3)}, accumulator_of(a.dtype()), a.device());
  kernels::matmul({flat(out), flat(a), flat(b), {}, scale});
  return out;
}

// A view of [batch, key_heads * group, ...] with the groups apart.
Array by_group(const Array& array, int64_t group) {
  return *array.view({array.size(0), array.size(1) / group, group, array.size(2), array.size(3)});
}

Shape with_whole_groups(const Attention& call, const Array& shared) {
  return {shared.size(0), shared.size(1) * call.group, shared.size(2), shared.size(3)};
}

// Row-major keys or values, with each query head's own.
Array for_each_head(const Attention& call, const Array& shared) {
  if (call.group == 1) return contiguous(shared);
  const Array repeated(with_whole_groups(call, shared), shared.dtype(), shared.device());
  copy(by_group(repeated, call.group), shared.unsqueeze(2));
  return contiguous(repeated.narrow(1, call.first_head, call.query.size(1)));
}

// Some query rows, and the leading keys that any of them sees.
struct Band {
  Array rows_of(const Array& array) const { return array.narrow(2, first, rows); }
  Array keys_of(const Array& array) const { return array.narrow(2, 0, keys); }

  int64_t first, rows, keys;
};

std::vector<Band> bands_of(const Attention& call) {
  const int64_t rows = call.query.size(2), keys = call.key.size(2);
  int64_t height =
      std::max<int64_t>(kMostScores / (call.query.size(0) * call.query.size(1) * keys), 1);
  if (call.is_causal) height = std::min(height, kCausalBand);
  std::vector<Band> bands;
  for (int64_t first = 0; first < rows; first += height) {
    const int64_t end = std::min(first + height, rows);
    bands.push_back(
        {first, end - first, call.is_causal ? std::min(call.first_row + end, keys) : keys});
  }
  return bands;
}

Array scores_of(const Attention& call, const Band& band, const Array& query, const Array& key) {
  Array scores = multiply(band.rows_of(query), band.keys_of(key).transpose(2, 3), call.scale);
  if (call.mask) {
    const Array mask = band.rows_of(call.mask).narrow(3, 0, band.keys);
    const Formula hide = [](const Exprs& in) -> Exprs {
      return {where(in[1] != 0, in[0], -kInfinity)};
    };
    const Formula add = [](const Exprs& in) -> Exprs { return {in[0] + in[1]}; };
    evaluate({&scores}, {&scores, &mask}, {}, scores.dtype(), mask.dtype() == boolean ? hide : add);
  }
  // Every row of the band sees the keys before its first.
  if (const int64_t seen = call.first_row + band.first; call.is_causal && seen + 1 < band.keys) {
    const Array square = scores.narrow(3, seen, band.keys - seen);
    evaluate({&square}, {&square}, {}, scores.dtype(), [](const Exprs& in) -> Exprs {
      expr::Graph& graph = in[0].graph();
      return {where(graph.index(3) <= graph.index(2), in[0], -kInfinity)};
    });
  }
  return scores;
}

void run_attention(const Attention& call, const Array& out, const Array& log_sums) {
  if (fused_attention(call, out, log_sums)) return;
  const DType wide = log_sums.dtype();
  const Array query = contiguous(call.query), key = for_each_head(call, call.key);
  const Array value = cast(for_each_head(call, call.value), wide);
  for (const Band& band : bands_of(call)) {
    const Array scores = scores_of(call, band, query, key);
    const Array weights(scores.shape(), wide, Device::cuda);
    const Array summary({2, query.size(0), query.size(1), band.rows, 1}, wide, Device::cuda);
    kernels::softmax({{scores.numel() / band.keys, band.keys},
                      kernels::Phase::both,
                      summary,
                      {scores.data(), wide, band.keys, 1},
                      {weights.data(), wide, band.keys, 1}});
    const Array mixed = multiply(weights, band.keys_of(value));
    const Array greatest = summary.select(0, 0), sums = summary.select(0, 1);
    const Array band_out = band.rows_of(out), band_logs = band.rows_of(log_sums).unsqueeze(3);
    evaluate({&band_logs}, {&greatest, &sums}, {}, wide,
             [](const Exprs& in) -> Exprs { return {in[0] + log(in[1])}; });
    evaluate({&band_out}, {&mixed, &band_logs}, {}, wide,
             [](const Exprs& in) -> Exprs { return {where(in[1] == -kInfinity, 0, in[0])}; });
  }
}

// The gradient of keys or values, summed over the bands and then over each group of heads.
class SharedGradient {
 public:
  SharedGradient(const Attention& call, const Array& shared)
      : call_(call),
        sums_(filled(with_whole_groups(call, shared), 0, accumulator_of(shared.dtype()),
                     shared.device())) {}

  void add(const Band& band, const Array& term) const {
    const Array sums = band.keys_of(sums_.narrow(1, call_.first_head, term.size(1)));
    evaluate({&sums}, {&sums, &term}, {}, term.dtype(),
             [](const Exprs& in) -> Exprs { return {in[0] + in[1]}; });
  }
  void write(const Array& gradient) const {
    if (call_.group == 1) return copy(gradient, sums_);
    reduce_into(gradient.unsqueeze(2), by_group(sums_, call_.group), Reduce::sum);
  }

 private:
  const Attention& call_;
  Array sums_;
};

void run_attention_backward(const Attention& call, const kernels::AttentionGradients& grads) {
  if (fused_attention_backward(call, grads)) return;
  const DType wide = grads.log_sums.dtype();
  const Array query = contiguous(call.query), key = for_each_head(call, call.key);
  const Array value = for_each_head(call, call.value);
  const Array grad_out = contiguous(cast(grads.grad_out, query.dtype()));
  const Array wide_query = cast(query, wide), wide_key = cast(key, wide);
  const Array wide_grad_out = cast(grad_out, wide);

  const Array expected(grads.log_sums.unsqueeze(3).shape(), wide, Device::cuda);
  evaluate_reduced(expected, Reduce::sum, {&grad_out, &grads.out}, {}, wide,
                   [](const Exprs& in) -> Exprs { return {in[0] * in[1]}; });
  const SharedGradient grad_key(call, call.key), grad_value(call, call.value);
  if (grads.mask && call.is_causal) fill(grads.mask, 0);
  for (const Band& band : bands_of(call)) {
    const Array weights = scores_of(call, band, query, key);
    const Array log_sums = band.rows_of(grads.log_sums).unsqueeze(3);
    evaluate({&weights}, {&weights, &log_sums}, {}, wide, [](const Exprs& in) -> Exprs {
      return {where(in[1] == -kInfinity, 0, exp(in[0] - in[1]))};
    });
    grad_value.add(band, multiply(weights.transpose(2, 3), band.rows_of(wide_grad_out)));

    const Array slopes = multiply(band.rows_of(grad_out), band.keys_of(value).transpose(2, 3));
    const Array band_expected = band.rows_of(expected);
    evaluate({&slopes}, {&weights, &slopes, &band_expected}, {}, wide,
             [](const Exprs& in) -> Exprs { return {in[0] * (in[1] - in[2])}; });
    if (grads.mask) copy(band.rows_of(grads.mask).narrow(3, 0, band.keys), slopes);
    copy(band.rows_of(grads.query), multiply(slopes, band.keys_of(wide_key), call.scale));
    grad_key.add(band, multiply(slopes.transpose(2, 3), band.rows_of(wide_query), call.scale));
  }
  grad_key.write(grads.key);
  grad_value.write(grads.value);
}

const bool registered = kernels::attention.implement(Device::cuda, run_attention) &&
                        kernels::attention_backward.implement(Device::cuda, run_attention_backward);

}  // namespace
}  // namespace tessera::cuda
