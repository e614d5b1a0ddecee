#pragma once

#include <tessera/dtype.h>
#include <tessera/layout.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::nn {

struct FullyShardedOptions {
  /// Keeps each gathered weight until the backward pass has used it, which takes the memory of the
  /// whole weights. By default a layer is dropped after use, and gathered again for that pass.
  bool keep_gathered = false;
};

/// How a model lies on a mesh, said apart from the model's code. Styles compose, and change no
/// result. Patterns are those of `matches`, and one that matches nothing is an error.
class Parallel {
 public:
  /// No mesh: the parameters are plain tensors.
  Parallel() = default;
  /// Everything is replicated until a style says otherwise.
  explicit Parallel(const Mesh& mesh) : mesh_(mesh) {}

  /// Splits batches along `axis`.
  Parallel& data(std::string_view axis);
  /// The same, and splits the matching parameters, and with them their gradients and optimizer
  /// state. They are gathered a layer at a time, while the layer before computes.
  Parallel& fully_sharded(std::string_view axis, std::string pattern = "*",
                          const FullyShardedOptions& options = {});
  /// Splits dimension `dim` of the matching parameters that have one, and the work with it. For a
  /// `Linear`, 0 is the outputs and 1 the inputs; for an `Embedding`, 0 is the vocabulary.
  Parallel& tensor(std::string_view axis, std::string pattern, int dim);
  /// Splits the sequence between the tensor-parallel parts of a model. A matching `Linear` or
  /// `Embedding` leaves each rank some positions of its result; a matching norm works on those
  /// and gathers its own.
  Parallel& sequence(std::string_view axis, std::string pattern);
  /// Computes products in `dtype`, such as bf16. Parameters, their gradients, norms and sums across
  /// ranks keep their precision.
  Parallel& compute_in(DType dtype);

  /// The layout that shares out the first dimension of a batch along the data axes.
  Layout batch_layout() const;

 private:
  friend class Placer;

  enum class Style { fully_sharded, tensor, sequence };
  struct Rule {
    Style style;
    int axis;
    std::string pattern;
    int dim = 0;
    bool keep_gathered = false;
  };

  int find_axis(std::string_view name) const;

  std::optional<Mesh> mesh_;
  std::vector<int> data_axes_;
  std::vector<Rule> rules_;
  std::optional<DType> compute_dtype_;
};

}  // namespace tessera::nn
