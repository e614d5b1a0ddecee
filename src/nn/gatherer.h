#pragma once

#include <tessera/arguments.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "src/nn/placer.h"

namespace tessera::nn {

// Gathers fully sharded parameters a layer at a time. It holds the layer in use and, once it has
// seen the order in which layers come, starts on the next. All ranks decide alike, since they
// decide by the calls alone.
class Gatherer {
 public:
  struct Slot {
    std::size_t layer = 0;
    std::size_t member = 0;
  };

  // The layer is the name up to its last number, `h.3`, or else the parameter's own module.
  Slot add(const std::string& name, const Tensor& parameter, const Placing& placing, DType dtype);

  // The parameter under its layout and dtype of use, without history.
  Tensor gathered(Slot slot);
  // The backward pass has reached a parameter, so a layer that was kept for it may go.
  void release(Slot slot);

 private:
  struct Layer {
    std::vector<Tensor> parameters;
    std::vector<Layout> layouts;
    std::vector<DType> dtypes;
    bool keep_gathered = false;

    Tensors copies = {};
    std::function<Tensors()> arriving = {};
    // The writes that the parameters had seen when their gathering began.
    std::uint64_t writes = 0;

    std::uint64_t count_writes() const;
    bool is_fresh() const;
    std::vector<Tensor> take_shards();
    void start();
    void finish();
    void drop();
  };
  // The layer before, this one, and whether gradients are being recorded.
  using Turn = std::tuple<std::size_t, std::size_t, bool>;

  void enter(std::size_t layer);

  std::vector<Layer> layers_;
  std::map<std::pair<std::string, bool>, std::size_t> layer_numbers_;
  std::optional<Turn> turn_;
  // What followed each turn, unless that has varied or the parameters changed in between.
  std::map<Turn, std::optional<std::size_t>> successors_;
};

}  // namespace tessera::nn
