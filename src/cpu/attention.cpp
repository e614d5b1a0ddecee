#include "src/array/kernels/attention.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <forward_list>
#include <limits>
#include <memory>
#include <utility>

#include "src/array/elementwise.h"
#include "src/cpu/attention_rows.h"
#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

// A block of query rows meets the keys a block at a time, so that scores never leave the cache. The
// gradient works them out again from each row's logsumexp.
namespace tessera::cpu {
namespace {

constexpr std::int64_t kMostRows = 96;
constexpr std::int64_t kBlockKeys = 256;
// With fewer key heads than this, the gradient cuts their queries into parts for the threads. Each
// part has sums of its own, which fewer rows would not repay.
constexpr std::int64_t kEnoughTasks = 16;
constexpr std::int64_t kLeastRowsInPart = 448;

using PerRow = std::array<double, kMostRows>;

struct Sizes {
  explicit Sizes(const kernels::Attention& call)
      : heads(call.query.size(1)),
        rows(call.query.size(2)),
        size(call.query.size(3)),
        keys(call.key.size(2)),
        value_size(call.value.size(3)),
        seen_keys(call.is_causal ? std::min(keys, call.first_row + rows) : keys),
        // Short blocks follow the causal diagonal closely, and tall ones reuse the keys more.
        block_rows(std::min(rows, keys <= 512 ? 32 : kMostRows)),
        block_keys(std::min(keys, kBlockKeys)),
        dtype(accumulator_of(call.query.dtype())) {}

  std::int64_t heads, rows, size, keys, value_size, seen_keys, block_rows, block_keys;
  DType dtype;
};

// A matrix with padded rows.
struct Room {
  void clear() const { std::memset(matrix.data, 0, bytes); }

  Matrix matrix;
  std::int64_t bytes;
};

// Hands out memory that this thread keeps, as far as that goes, to one user at a time. Blocks from
// the common pool would lie in other cores' caches, and next to what those cores are writing.
class Scratch {
 public:
  Room take(std::int64_t rows, std::int64_t columns, DType dtype) {
    struct alignas(64) Kept {
      std::byte bytes[kKeptBytes];
    };
    thread_local const auto kept = std::make_unique_for_overwrite<Kept>();
    const std::int64_t stride = padded_stride(columns, dtype);
    const std::int64_t bytes = rows * stride * size_of(dtype);
    std::byte* data = used_ + bytes <= kKeptBytes
                          ? kept->bytes + std::exchange(used_, used_ + bytes)
                          : pooled_.emplace_front(bytes, Device::cpu).data();
    return {{data, dtype, stride}, bytes};
  }

 private:
  static constexpr std::int64_t kKeptBytes = 1 << 20;

  std::int64_t used_ = 0;
  std::forward_list<Storage> pooled_;
};

// The scores of one block of query rows at a time, as both passes need them.
class Scorer : protected Sizes {
 protected:
  explicit Scorer(const kernels::Attention& call) : Sizes(call), call_(call) {}

  // False if they are loaded already.
  bool load_keys(std::int64_t batch, std::int64_t key_head) {
    if (std::exchange(loaded_, batch * heads + key_head) == batch * heads + key_head) return false;
    keys_across_ =
        at_hand(key_buffer_, matrix_of(call_.key, batch, key_head).transposed(), size, seen_keys);
    return true;
  }

  // Keys or values in `buffer`. A few rows, as in decoding, read them where they lie instead.
  Matrix at_hand(const Room& buffer, const Matrix& matrix, std::int64_t height,
                 std::int64_t width) const {
    if (rows <= kFewRows) return matrix;
    pack(buffer.matrix, matrix, height, width);
    return buffer.matrix;
  }
  void multiply_at_hand(const Product& product) const {
    rows <= kFewRows ? multiply(product) : multiply_in_cache(product);
  }

  void load_queries(std::int64_t batch, std::int64_t head, std::int64_t first) {
    count_ = std::min(block_rows, rows - first);
    visible_ = call_.is_causal ? call_.first_row + first + 1 : keys;
    pack(queries_.matrix, matrix_of(call_.query, batch, head).from(first, 0), count_, size);
    if (call_.mask) mask_ = matrix_of(call_.mask, batch, head).from(first, 0);
  }

  // Calls `use(first_key, scores)` for each block of keys that some row sees.
  template <class Use>
  void for_each_block(const Use& use) {
    const std::int64_t end = std::min(keys, visible_ + count_ - 1);
    for (std::int64_t first = 0; first < end; first += block_keys) {
      const Scores scores{{scores_.matrix, count_, std::min(block_keys, end - first)},
                          visible_ - first};
      if (call_.mask) {
        pack(scores.values, mask_.from(0, first), count_, scores.columns);
        if (!vectors_.open_mask(scores, mask_.dtype == boolean)) continue;
      }
      multiply_at_hand({scores.values, queries_.matrix, keys_across_.from(0, first), count_,
                        scores.columns, size, call_.scale, call_.mask ? scores.values : Matrix{}});
      use(first, scores);
    }
  }

  Scratch scratch_;
  const kernels::Attention& call_;
  const AttentionRows& vectors_ = attention_rows(dtype);
  const Room queries_ = scratch_.take(block_rows, size, dtype);
  std::int64_t count_ = 0;

 private:
  const Room key_buffer_ = scratch_.take(size, seen_keys, dtype);
  Matrix keys_across_;
  const Room scores_ = scratch_.take(block_rows, block_keys, dtype);
  Matrix mask_;
  std::int64_t visible_ = 0;
  std::int64_t loaded_ = -1;
};

class Forward : Scorer {
 public:
  Forward(const kernels::Attention& call, const Array& out, const Array& log_sums)
      : Scorer(call), out_(out), log_sums_(log_sums) {}

  void run(std::int64_t batch, std::int64_t head, std::int64_t first) {
    load_key_head(batch, (call_.first_head + head) / call_.group);
    load_queries(batch, head, first);
    PerRow maxima, sums, factors;
    maxima.fill(-std::numeric_limits<double>::infinity());
    sums.fill(0);
    const Block mixed{mixed_.matrix, count_, value_size};
    Matrix earlier;
    for_each_block([&](std::int64_t first_key, const Scores& weights) {
      vectors_.exponentiate(weights, maxima.data(), sums.data(), factors.data());
      if (earlier.data) vectors_.scale_rows(mixed, factors.data());
      multiply_at_hand({mixed.values, weights.values, values_.from(first_key, 0), count_,
                        value_size, weights.columns, 1, earlier});
      earlier = mixed.values;
    });
    if (!earlier.data) mixed_.clear();

    for (std::int64_t r = 0; r < count_; ++r) {
      factors[r] = sums[r] == 0 ? 0 : 1 / sums[r];
      maxima[r] += std::log(sums[r]);
    }
    vectors_.scale_rows(mixed, factors.data());
    unpack(matrix_of(out_, batch, head).from(first, 0), mixed.values, count_, value_size);
    write_run(matrix_of(log_sums_, 0, batch).at(head, first), dtype, 1, maxima.data(), count_);
  }

 private:
  void load_key_head(std::int64_t batch, std::int64_t key_head) {
    if (!load_keys(batch, key_head)) return;
    values_ =
        at_hand(value_buffer_, matrix_of(call_.value, batch, key_head), seen_keys, value_size);
  }

  const Array& out_;
  const Array& log_sums_;
  const Room value_buffer_ = scratch_.take(seen_keys, value_size, dtype);
  Matrix values_;
  const Room mixed_ = scratch_.take(block_rows, value_size, dtype);
};

// One thread has a part of a key head to itself, so its sums have one order.
class Gradient : Scorer {
 public:
  Gradient(const kernels::Attention& call, const kernels::AttentionGradients& gradients,
           std::int64_t parts)
      : Scorer(call), gradients_(gradients), parts_(parts) {}

  void run(std::int64_t batch, std::int64_t key_head, std::int64_t part, const Matrix& to_keys,
           const Matrix& to_values) {
    load_key_head(batch, key_head);
    grad_keys_.clear();
    grad_values_.clear();
    const std::int64_t start = key_head * call_.group - call_.first_head;
    const std::int64_t end = std::min(heads, start + call_.group);
    std::int64_t turn = 0;
    for (std::int64_t head = std::max<std::int64_t>(start, 0); head < end; ++head) {
      for (std::int64_t first = 0; first < rows; first += block_rows) {
        // Parts take turns back and forth, since later rows cost more under a causal mask.
        const std::int64_t place = turn++ % (2 * parts_);
        if (std::min(place, 2 * parts_ - 1 - place) == part) run_rows(batch, head, first);
      }
    }
    unpack(to_keys, grad_keys_.matrix, keys, size);
    unpack(to_values, grad_values_.matrix, keys, value_size);
  }

 private:
  void load_key_head(std::int64_t batch, std::int64_t key_head) {
    if (!load_keys(batch, key_head)) return;
    pack(keys_.matrix, matrix_of(call_.key, batch, key_head), seen_keys, size);
    pack(values_across_.matrix, matrix_of(call_.value, batch, key_head).transposed(), value_size,
         seen_keys);
  }

  void run_rows(std::int64_t batch, std::int64_t head, std::int64_t first) {
    const auto rows_of = [&](const Array& array) {
      return matrix_of(array, batch, head).from(first, 0);
    };
    load_queries(batch, head, first);
    pack(grad_out_.matrix, rows_of(gradients_.grad_out), count_, value_size);
    pack(out_.matrix, rows_of(gradients_.out), count_, value_size);
    PerRow means, log_sums;
    vectors_.dot_rows(means.data(), {out_.matrix, count_, value_size}, grad_out_.matrix);
    const Matrix saved = matrix_of(gradients_.log_sums, 0, batch).from(head, first);
    read_run(log_sums.data(), saved.data, dtype, saved.column_stride, count_);
    grad_queries_.clear();
    for (std::int64_t r = 0; gradients_.mask && r < count_; ++r) {
      std::memset(rows_of(gradients_.mask).at(r, 0), 0, keys * size_of(gradients_.mask.dtype()));
    }

    for_each_block([&](std::int64_t first_key, const Scores& weights) {
      const std::int64_t count = weights.columns;
      const Matrix grad_scores = grad_scores_.matrix;
      multiply_in_cache({grad_scores, grad_out_.matrix, values_across_.matrix.from(0, first_key),
                         count_, count, value_size});
      vectors_.differentiate(weights, grad_scores, log_sums.data(), means.data());
      accumulate({grad_values_.matrix.from(first_key, 0), weights.values.transposed(),
                  grad_out_.matrix, count, value_size, count_});
      accumulate({grad_keys_.matrix.from(first_key, 0), grad_scores.transposed(), queries_.matrix,
                  count, size, count_, call_.scale});
      accumulate({grad_queries_.matrix, grad_scores, keys_.matrix.from(first_key, 0), count_, size,
                  count, call_.scale});
      if (gradients_.mask) {
        unpack(rows_of(gradients_.mask).from(0, first_key), grad_scores, count_, count);
      }
    });
    unpack(rows_of(gradients_.query), grad_queries_.matrix, count_, size);
  }

  static void accumulate(Product product) {
    product.addend = product.c;
    multiply_in_cache(product);
  }

  const kernels::AttentionGradients& gradients_;
  std::int64_t parts_;
  const Room keys_ = scratch_.take(seen_keys, size, dtype);
  const Room values_across_ = scratch_.take(value_size, seen_keys, dtype);
  const Room out_ = scratch_.take(block_rows, value_size, dtype);
  const Room grad_out_ = scratch_.take(block_rows, value_size, dtype);
  const Room grad_scores_ = scratch_.take(block_rows, block_keys, dtype);
  const Room grad_queries_ = scratch_.take(block_rows, size, dtype);
  const Room grad_keys_ = scratch_.take(keys, size, dtype);
  const Room grad_values_ = scratch_.take(keys, value_size, dtype);
};

void attention(const kernels::Attention& call, const Array& out, const Array& log_sums) {
  const Sizes sizes(call);
  const std::int64_t blocks = (sizes.rows + sizes.block_rows - 1) / sizes.block_rows;
  const auto run = [&](std::int64_t begin, std::int64_t end) {
    Forward forward(call, out, log_sums);
    for (std::int64_t task = begin; task < end; ++task) {
      // Under a causal mask later rows cost more, so early and late blocks alternate.
      const std::int64_t turn = task % blocks;
      const std::int64_t block = turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2;
      const std::int64_t head = task / blocks;
      forward.run(head / sizes.heads, head % sizes.heads, block * sizes.block_rows);
    }
  };
  parallel_for(call.query.size(0) * sizes.heads * blocks,
               grain_for((4 * sizes.block_rows + sizes.size) * sizes.keys), run);
}

void attention_backward(const kernels::Attention& call,
                        const kernels::AttentionGradients& gradients) {
  const std::int64_t key_heads = call.key.size(1);
  const std::int64_t tasks = call.query.size(0) * key_heads;
  const std::int64_t rows = call.group * call.query.size(2);
  const auto parts = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(
      std::max<std::int64_t>(1, std::min(kEnoughTasks / tasks, rows / kLeastRowsInPart))));
  const auto terms_of = [&](const Array& total) {
    if (parts == 1) return total.unsqueeze(0);
    Shape shape = total.shape();
    shape.insert(shape.begin(), parts);
    return Array(shape, accumulator_of(total.dtype()), Device::cpu);
  };
  const Array keys = terms_of(gradients.key);
  const Array values = terms_of(gradients.value);

  const auto run = [&](std::int64_t begin, std::int64_t end) {
    Gradient gradient(call, gradients, parts);
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t part = task % parts;
      const std::int64_t batch = task / parts / key_heads;
      const std::int64_t head = task / parts % key_heads;
      gradient.run(batch, head, part, matrix_of(keys.select(0, part), batch, head),
                   matrix_of(values.select(0, part), batch, head));
    }
  };
  parallel_for(tasks * parts, grain_for(8 * rows / parts * call.key.size(2)), run);
  if (parts == 1) return;
  reduce_into(gradients.key.unsqueeze(0), keys, Reduce::sum);
  reduce_into(gradients.value.unsqueeze(0), values, Reduce::sum);
}

const bool registered = kernels::attention.implement(Device::cpu, attention) &&
                        kernels::attention_backward.implement(Device::cpu, attention_backward);

}  // namespace
}  // namespace tessera::cpu
