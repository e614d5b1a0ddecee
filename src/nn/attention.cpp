#include <tessera/distribution.h>
#include <tessera/extend/op.h>
#include <tessera/nn/attention.h>
#include <tessera/ops/attention.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/views.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tessera::nn {
namespace {

// Radians for each position.
double speed_of(std::int64_t pair, std::int64_t head_width, const RotaryOptions& options) {
  const double speed = std::pow(options.base, -2.0 * pair / head_width);
  if (options.original_context == 0) return speed / options.factor;
  const double turns = speed * options.original_context / (2 * std::numbers::pi);
  const double kept =
      std::clamp((turns - options.low_turns) / (options.high_turns - options.low_turns), 0.0, 1.0);
  return std::lerp(speed / options.factor, speed, kept);
}

Layout replicated_like(const Tensor& x) {
  return x.layout().has_mesh() ? Layout::replicated(x.mesh()) : Layout();
}

std::int64_t checked_key_heads(std::int64_t heads, std::int64_t given) {
  require(heads > 0 && given >= 0 && (given == 0 || heads % given == 0),
          "attention's {} heads do not make equal groups for {} key heads", heads, given);
  return given == 0 ? heads : given;
}

std::int64_t checked_head_width(std::int64_t width, std::int64_t heads, std::int64_t given) {
  require(given > 0 || (given == 0 && width % heads == 0),
          "attention's {} heads do not divide its width of {}: change one of them", heads, width);
  return given == 0 ? width / heads : given;
}

LinearOptions in_parts(LinearOptions options, std::int64_t outputs, std::int64_t inputs) {
  options.output_parts = outputs;
  options.input_parts = inputs;
  return options;
}

// Queries stay with their key head. A lone key head is replicated, which frees them.
std::int64_t query_parts(std::int64_t heads, std::int64_t key_heads) {
  return key_heads == 1 ? heads : key_heads;
}

}  // namespace

Tensor Rotation::operator()(const Tensor& heads) const {
  if (!cos.defined()) return heads;
  require(heads.dim() >= 3 && heads.size(-3) == cos.size(0) && heads.size(-1) == 2 * cos.size(2),
          "this rotation takes [..., {}, heads, {}], but got {}", cos.size(0), 2 * cos.size(2),
          heads.shape());
  const std::vector<Tensor> halves = chunk(heads, 2, -1);
  const Tensor &first = halves[0], &second = halves[1];
  return cat({(first * cos - second * sin).to(heads.dtype()),
              (second * cos + first * sin).to(heads.dtype())},
             -1);
}

RotaryEmbedding::RotaryEmbedding(const Module& module, std::int64_t head_width,
                                 const RotaryOptions& options)
    : dtype_(accumulator_of(module.dtype())) {
  require(head_width > 0 && head_width % 2 == 0,
          "rotary embedding turns pairs, so it needs an even head width, but got {}", head_width);
  require(options.base > 0 && options.factor > 0 && options.original_context >= 0 &&
              options.low_turns < options.high_turns,
          "rotary embedding needs a positive base and factor, and fewer low turns than high ones, "
          "but got {}, {}, {} and {}",
          options.base, options.factor, options.low_turns, options.high_turns);
  std::vector<double> speeds(head_width / 2);
  for (std::int64_t pair = 0; pair < std::ssize(speeds); ++pair) {
    speeds[pair] = speed_of(pair, head_width, options);
  }
  speeds_ = tensor(speeds);
  if (const Layout layout = module.replicated(); layout.has_mesh()) {
    speeds_ = distribute(speeds_, layout);
  }
}

Rotation RotaryEmbedding::operator()(std::int64_t start, std::int64_t length) const {
  // In f64, since an angle of 10^5 radians has few digits left after the point.
  const Tensor positions = arange(start, start + length, speeds_.layout(), {.dtype = f64});
  const Tensor angles = reshape(positions, {length, 1, 1}) * speeds_;
  return {cos(angles).to(dtype_), sin(angles).to(dtype_)};
}

std::array<Tensor, 2> KeyValueCache::extend(const Tensor& keys, const Tensor& values) {
  require(!keys.requires_grad() && !values.requires_grad(),
          "a key-value cache keeps no history: use it under `NoGrad`");
  require(keys.dim() == 4 && values.dim() == 4 && keys.size(2) == values.size(2),
          "a key-value cache takes [batch, heads, positions, head_width], but got {} and {}",
          keys.shape(), values.shape());
  const std::int64_t added = keys.size(2), length = length_ + added;
  std::array<Tensor, 2> all = {keys, values};
  for (std::size_t i = 0; i < all.size(); ++i) {
    Tensor& held = held_[i];
    Shape shape = all[i].shape();
    if (held.defined()) {
      require(held.size(0) == shape[0] && held.size(1) == shape[1] && held.size(3) == shape[3],
              "the cache holds a batch of {}, with {} heads of {}, but got {}", held.size(0),
              held.size(1), held.size(3), shape);
    }
    if (!held.defined() || held.size(2) < length || version_of(held) != versions_[i]) {
      shape[2] = 2 * length;
      const Tensor& model = held.defined() ? held : all[i];
      Layout layout = model.layout().resolved();
      for (int axis = 0; axis < std::ssize(layout.placements()); ++axis) {
        if (layout.placements()[axis] == Shard(2)) layout = layout.with(axis, Replicate());
      }
      const Tensor larger =
          empty(shape, layout, {.dtype = model.dtype(), .device = model.device()});
      if (held.defined()) narrow(larger, 2, 0, length_).copy_(narrow(held, 2, 0, length_));
      held = larger;
    }
    narrow(held, 2, length_, added).copy_(all[i]);
    versions_[i] = version_of(held);
    all[i] = narrow(held, 2, 0, length);
  }
  length_ = length;
  return all;
}

SelfAttention::SelfAttention(const Module& module, std::int64_t width, std::int64_t heads,
                             const SelfAttentionOptions& options)
    : heads_(heads),
      key_heads_(checked_key_heads(heads, options.key_heads)),
      head_width_(checked_head_width(width, heads, options.head_width)),
      is_causal_(options.is_causal),
      query_(module / options.names[0], width, heads * head_width_,
             in_parts(options.input, query_parts(heads, key_heads_), 0)),
      key_(module / options.names[1], width, key_heads_ * head_width_,
           in_parts(options.input, key_heads_, 0)),
      value_(module / options.names[2], width, key_heads_ * head_width_,
             in_parts(options.input, key_heads_, 0)),
      output_(module / options.names[3], heads * head_width_, width,
              in_parts(options.output, 0, query_parts(heads, key_heads_))) {}

Tensor SelfAttention::operator()(const Tensor& x, const Rotation& rotation,
                                 KeyValueCache* cache) const {
  require(x.dim() == 3, "attention takes [batch, length, width], but got {}", x.shape());
  const std::int64_t length = x.size(1), past = cache != nullptr ? cache->length() : 0;
  const auto project = [&](const Linear& projection, std::int64_t heads, const Rotation& turn) {
    return transpose(turn(reshape(projection(x), {x.size(0), length, heads, head_width_})), 1, 2);
  };
  const Tensor query = project(query_, heads_, rotation);
  std::array<Tensor, 2> seen = {project(key_, key_heads_, rotation),
                                project(value_, key_heads_, {})};
  if (cache != nullptr) seen = cache->extend(seen[0], seen[1]);

  // The op's own causal mask starts at the first key.
  Tensor mask;
  if (is_causal_ && past > 0 && length > 1) {
    mask = tril(ones({length, past + length}, replicated_like(query),
                     {.dtype = boolean, .device = query.device()}),
                {.diagonal = past});
  }
  const Tensor mixed = scaled_dot_product_attention(
      query, seen[0], seen[1], mask,
      {.is_causal = is_causal_ && past == 0, .enable_gqa = key_heads_ != heads_});
  return output_(flatten(transpose(mixed, 1, 2), 2));
}

}  // namespace tessera::nn
