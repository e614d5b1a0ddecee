#include "src/cuda/fused_attention.h"

#include "src/array/elementwise.h"
#include "src/cuda/device/attention.h"
#include "src/cuda/launch.h"
#include "src/cuda/runtime.h"

namespace tessera::cuda {
namespace {

using kernels::Attention;

// Heads are padded to a power of two. A larger one's gradient does not fit a thread's registers.
constexpr std::int64_t kSmallestHead = 32, kLargestHead = 128;
// The kernels add up positions as ints.
constexpr std::int64_t kMostRows = 1 << 29;

bool is_in_packs(const Array& array) {
  const int width = pack_width(array.dtype());
  bool fits = is_aligned(array.data(), kPackBytes) && array.stride(3) == 1;
  for (int dim = 0; dim < 3; ++dim) fits &= array.size(dim) == 1 || array.stride(dim) % width == 0;
  return fits;
}

Array in_packs(const Array& array) {
  if (is_in_packs(array)) return array;
  Array packed(array.shape(), array.dtype(), array.device());
  copy(packed, array);
  return packed;
}

bool suits(const Attention& call) {
  const auto fits = [](const Array& heads) {
    return heads.size(3) <= kLargestHead && heads.size(3) % pack_width(heads.dtype()) == 0 &&
           heads.size(2) <= kMostRows;
  };
  return size_of(call.query.dtype()) == 2 && !call.mask && fits(call.query) && fits(call.value) &&
         architecture() >= 80;
}

Heads heads_of(const Array& array) {
  return {array.data(),
          array.stride(0),
          array.stride(1),
          array.stride(2),
          static_cast<int>(array.size(2)),
          static_cast<int>(array.size(3)),
          array.dtype() == f32};
}

// One call's inputs, as the kernels take them.
struct Launcher {
  Launcher(const Attention& call, const Array& out, const Array& log_sums)
      : query(in_packs(call.query)), key(in_packs(call.key)), value(in_packs(call.value)) {
    args.query = heads_of(query);
    args.key = heads_of(key);
    args.value = heads_of(value);
    args.out = heads_of(out);
    args.log_sums = reinterpret_cast<float*>(log_sums.data());
    args.heads = static_cast<int>(query.size(1));
    args.key_heads = static_cast<int>(key.size(1));
    args.group = static_cast<int>(call.group);
    args.first_head = static_cast<int>(call.first_head);
    args.reach = static_cast<int>(std::min(call.is_causal ? call.first_row : kMostRows, kMostRows));
    args.scale = static_cast<float>(call.scale);
  }

  // With blocks for all rows of `owned`.
  void run(std::string_view function, const Array& owned) const {
    const std::int64_t size = covering(std::max({query.size(3), value.size(3), kSmallestHead}));
    launch({"attention", function, {query.dtype(), size}, kAttentionThreads},
           owned.size(0) * owned.size(1) * divide_up(owned.size(2), kOwnRows), args);
  }

  Array query, key, value;
  AttentionArgs args = {};
};

}  // namespace

bool fused_attention(const Attention& call, const Array& out, const Array& log_sums) {
  if (!suits(call) || !is_in_packs(out)) return false;
  Launcher(call, out, log_sums).run("attend", call.query);
  return true;
}

bool fused_attention_backward(const Attention& call, const kernels::AttentionGradients& grads) {
  if (!suits(call) || grads.mask || !is_in_packs(grads.query) || !is_in_packs(grads.key) ||
      !is_in_packs(grads.value)) {
    return false;
  }
  const Array out = in_packs(grads.out), log_sums = contiguous(grads.log_sums);
  const Array grad_out = in_packs(cast(grads.grad_out, call.query.dtype()));
  const Array expected(log_sums.shape(), f32, Device::cuda);
  Launcher launcher(call, out, log_sums);
  launcher.args.grad_out = heads_of(grad_out);
  launcher.args.grad_query = heads_of(grads.query);
  launcher.args.grad_key = heads_of(grads.key);
  launcher.args.grad_value = heads_of(grads.value);
  launcher.args.expected = reinterpret_cast<float*>(expected.data());
  launcher.run("attend_to_queries", call.query);
  launcher.run("attend_to_keys", call.key);
  return true;
}

}  // namespace tessera::cuda
