#include <fmt/format.h>
#include <tessera/autograd.h>
#include <tessera/ops/views.h>

#include <cmath>
#include <ostream>

#include "src/dispatch/caller.h"
#include "src/dispatch/tensor_impl.h"

namespace tessera {
namespace {

constexpr std::int64_t kMostShownWhole = 1000;
constexpr std::int64_t kEdge = 3;
constexpr std::size_t kLineWidth = 100;

// One format for all, so that columns line up.
std::vector<std::string> float_texts(const std::vector<double>& values) {
  double largest = 0;
  bool are_whole = true;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    largest = std::max(largest, std::abs(value));
    are_whole &= value == std::trunc(value);
  }
  const bool is_scientific = largest >= 1e8 || (largest > 0 && largest < 1e-3);
  std::vector<std::string> texts;
  texts.reserve(values.size());
  for (const double value : values) {
    texts.push_back(is_scientific ? fmt::format("{:.4e}", value)
                                  : fmt::format("{:.{}f}", value, are_whole ? 1 : 4));
  }
  return texts;
}

std::vector<std::string> element_texts(const Tensor& tensor) {
  if (is_floating(tensor.dtype())) return float_texts(tensor.to_vector<double>());
  std::vector<std::string> texts;
  for (const std::int64_t value : tensor.to_vector<std::int64_t>()) {
    texts.push_back(tensor.dtype() == boolean ? fmt::to_string(value != 0) : fmt::to_string(value));
  }
  return texts;
}

class Printer {
 public:
  Printer(const Shape& whole, const Tensor& shown)
      : whole_(whole), shown_(shown.shape()), texts_(element_texts(shown)) {
    for (const std::string& text : texts_) width_ = std::max(width_, text.size());
  }

  std::string block(int dim) {
    if (dim == shown_.rank()) return fmt::format("{:>{}}", texts_[next_++], width_);
    const int inner_dims = shown_.rank() - dim - 1;
    const std::string new_line =
        "," + std::string(std::max(inner_dims, 1), '\n') + std::string(dim + 1, ' ');
    const auto per_line =
        inner_dims > 0 ? 1 : std::max<std::int64_t>(kLineWidth / (width_ + 2), 2 * kEdge);
    std::string text = "[";
    for (std::int64_t i = 0; i < shown_[dim]; ++i) {
      const std::string gap = i == 0 ? "" : i % per_line == 0 ? new_line : ", ";
      if (i == kEdge && shown_[dim] < whole_[dim]) text += gap + "...";
      text += gap + block(dim + 1);
    }
    return text + "]";
  }

 private:
  Shape whole_;
  Shape shown_;
  std::vector<std::string> texts_;
  std::size_t width_ = 0;
  std::size_t next_ = 0;
};

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  const std::string heading = to_string(*tensor.impl().spec);
  if (tensor.numel() == 0) return heading + " []";
  return on_behalf_of({"printing a tensor", {}}, [&] {
    // Only the edges of a large tensor travel.
    const NoGrad no_grad;
    Tensor shown = tensor;
    for (int dim = 0; dim < tensor.dim() && tensor.numel() > kMostShownWhole; ++dim) {
      if (shown.size(dim) <= 2 * kEdge) continue;
      shown = cat({narrow(shown, dim, 0, kEdge), narrow(shown, dim, -kEdge, kEdge)}, dim);
    }
    return heading + (tensor.dim() > 1 ? '\n' : ' ') + Printer(tensor.shape(), shown).block(0);
  });
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

}  // namespace tessera
