#include "src/array/kernels/attention.h"

#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/ops/attention.h>

#include <cmath>

#include "src/array/elementwise.h"

namespace tessera {
namespace {

// An entry counted from the back, or `absent`.
std::int64_t from_back(const Dims& dims, int dim, std::int64_t absent) {
  return dims.rank() < -dim ? absent : dims[dims.rank() + dim];
}

double scale_of(const Arguments& args, const Shape& query) {
  return args.has("scale") ? args.real("scale") : 1 / std::sqrt(query.back());
}

// This rank's part of a call, brought to the kernels' four dimensions.
class LocalAttention {
 public:
  // Output 0 has the leading dimensions and the rows of the query's side in both passes.
  LocalAttention(const Arguments& args, const LocalCall& call)
      : args_(args), call_(call), shape_(call.output().shape()) {
    const bool key_has_heads = from_back(call.spec("key").shape, -3, 1) != 1;
    const char* widest = key_has_heads ? "key" : "value";
    heads_ = from_back(shape_, -3, 1);
    key_heads_ = from_back(call.input(widest).shape(), -3, 1);
    if (is_empty()) return;
    group_ = from_back(call.output_spec().shape, -3, 1) / from_back(call.spec(widest).shape, -3, 1);
    const std::int64_t start = from_back(call.output_box().start, -3, 0);
    first_head_ = start % group_;
    first_used_ = start / group_ - from_back(call.box(widest).start, -3, 0);
    used_ = (first_head_ + heads_ - 1) / group_ + 1;
  }

  // Then nothing is attended to, and every result is zero.
  bool is_empty() const {
    return call_.output().numel() == 0 || call_.input("query").numel() == 0 ||
           call_.input("key").numel() == 0 || call_.input("value").numel() == 0;
  }

  Array read(const Array& array) const { return fold(array, heads_); }

  // An output for the kernel, which `finish` copies if the real one has unsuitable strides.
  Array write(const Array& output) {
    const Shape shape = folded_shape(output, from_back(output.shape(), -3, 1));
    std::optional<Array> view = output.view(shape);
    if (view && (view->stride(3) == 1 || shape[3] == 1)) return *view;
    staged_.emplace_back(output, Array(output.shape(), output.dtype(), output.device()));
    return reshape(staged_.back().second, shape);
  }

  Array write_keys(const Array& output) {
    const Array all = write(output);
    if (used_ < key_heads_) fill(all, 0);
    return all.narrow(1, first_used_, used_);
  }

  // Calls `kernel` with the inputs and then `results`.
  template <class Kernel, class... Results>
  void run(const Kernel& kernel, const Results&... results) const {
    const Array query = read(call_.input("query"));
    const Array key = read_keys(call_.input("key"));
    const Array value = read_keys(call_.input("value"));
    Array mask = call_.input("attn_mask");
    if (mask) {
      while (mask.rank() < 2) mask = mask.unsqueeze(0);
      mask = read(mask).broadcast_to({query.size(0), heads_, query.size(2), key.size(2)});
    }
    kernel({query, key, value, mask, scale_of(args_, query.shape()), args_.flag("is_causal"),
            from_back(call_.output_box().start, -2, 0), group_, first_head_},
           results...);
    for (const auto& [output, stage] : staged_) copy(output, stage);
  }

 private:
  Shape batch() const { return {shape_.begin(), shape_.begin() + std::max(shape_.rank() - 3, 0)}; }

  Shape folded_shape(const Array& array, std::int64_t heads) const {
    return {batch().numel(), heads, array.size(-2), array.size(-1)};
  }

  Array fold(const Array& array, std::int64_t heads) const {
    Shape shape = batch();
    for (const std::int64_t size : {heads, array.size(-2), array.size(-1)}) shape.push_back(size);
    return reshape(array.broadcast_to(shape), folded_shape(array, heads));
  }

  Array read_keys(const Array& array) const {
    return fold(array, key_heads_).narrow(1, first_used_, used_);
  }

  const Arguments& args_;
  const LocalCall& call_;
  const Shape& shape_;
  std::int64_t heads_ = 1;
  std::int64_t key_heads_ = 1;
  std::int64_t group_ = 1;
  std::int64_t first_head_ = 0;
  // The key heads that this rank's query heads use, among those that it holds.
  std::int64_t first_used_ = 0;
  std::int64_t used_ = 0;
  std::vector<std::pair<Array, Array>> staged_;
};

void fill_with_zeros(ArrayList outputs) {
  for (const Array* output : outputs) fill(*output, 0);
}

void attention_kernel(const Arguments& args, LocalCall& call) {
  LocalAttention local(args, call);
  if (local.is_empty()) return fill_with_zeros(call.outputs());
  const Array out = local.write(call.output());
  local.run(kernels::attention, out, local.write(call.output(1)).select(3, 0));
}

void attention_backward_kernel(const Arguments& args, LocalCall& call) {
  LocalAttention local(args, call);
  if (local.is_empty()) return fill_with_zeros(call.outputs());
  local.run(kernels::attention_backward,
            kernels::AttentionGradients{
                local.read(call.input("output")), local.read(call.input("log_sums")).select(3, 0),
                local.read(call.input("grad")), local.write(call.output(0)),
                local.write_keys(call.output(1)), local.write_keys(call.output(2)),
                args.flag("of_mask") ? local.write(call.output(3)) : Array()});
}

const Op& kAttentionBackward =
    implement("attention_backward", {.kernel = attention_backward_kernel});

void attention_gradient(const Arguments& args, Backward& backward) {
  Tensors gradients = kAttentionBackward.all(
      backward.saved("query"), backward.saved("key"), backward.saved("value"),
      backward.saved("attn_mask"), backward.saved("output"), backward.saved("log_sums"),
      backward.grad(), args.flag("is_causal"), scale_of(args, backward.spec("query")->shape),
      args.flag("enable_gqa"), backward.needs("attn_mask"));
  for (int operand = 0; operand < std::ssize(gradients); ++operand) {
    backward.set(operand, std::move(gradients[operand]));
  }
}

const Op& kAttention =
    implement("scaled_dot_product_attention",
              {.kernel = attention_kernel,
               .gradient = attention_gradient,
               .saves = {"query", "key", "value", "attn_mask", "output", "log_sums"}});

}  // namespace

Tensor scaled_dot_product_attention(TensorArg query, const Tensor& key, const Tensor& value,
                                    const Tensor& attn_mask, const AttentionOptions& options) {
  return kAttention(query, key, value, attn_mask, options.is_causal, options.scale,
                    options.enable_gqa, options.out);
}

}  // namespace tessera
