#include "src/nn/gatherer.h"

#include <tessera/autograd.h>

#include "src/dispatch/movement.h"
#include "src/dispatch/recording.h"
#include "src/dispatch/views.h"

namespace tessera::nn {
namespace {

std::string layer_of(const std::string& name) {
  std::size_t start = 0, after_number = 0;
  for (std::size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', start)) {
    const bool is_number = name.find_first_not_of("0123456789", start) == dot;
    start = dot + 1;
    if (is_number) after_number = start;
  }
  return name.substr(0, after_number > 0 ? after_number : start);
}

}  // namespace

// Versions only grow, so their sum changes with any write.
std::uint64_t Gatherer::Layer::count_writes() const {
  std::uint64_t total = 0;
  for (const Tensor& parameter : parameters) total += current(parameter).version();
  return total;
}

bool Gatherer::Layer::is_fresh() const {
  return (arriving || copies.size() == parameters.size()) && writes == count_writes() &&
         std::all_of(copies.begin(), copies.end(),
                     [](const Tensor& copy) { return copy.impl().version() == 0; });
}

// Narrowed before they travel.
std::vector<Tensor> Gatherer::Layer::take_shards() {
  drop();
  writes = count_writes();
  std::vector<Tensor> shards;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    shards.push_back(convert(parameters[i], dtypes[i]));
  }
  return shards;
}

void Gatherer::Layer::start() {
  if (!is_fresh()) arriving = start_relayouts(take_shards(), layouts, false);
}

void Gatherer::Layer::finish() {
  if (!is_fresh()) {
    copies = relayout_all(take_shards(), layouts, false);
  } else if (arriving) {
    copies = std::exchange(arriving, {})();
  }
}

void Gatherer::Layer::drop() {
  if (arriving) std::exchange(arriving, {})();
  copies.clear();
}

Gatherer::Slot Gatherer::add(const std::string& name, const Tensor& parameter,
                             const Placing& placing, DType dtype) {
  const auto [found, is_new] =
      layer_numbers_.try_emplace({layer_of(name), placing.keep_gathered}, layers_.size());
  if (is_new) layers_.emplace_back().keep_gathered = placing.keep_gathered;
  Layer& layer = layers_[found->second];
  layer.drop();
  layer.parameters.push_back(parameter);
  layer.layouts.push_back(placing.used);
  layer.dtypes.push_back(dtype);
  return {found->second, layer.parameters.size() - 1};
}

Tensor Gatherer::gathered(Slot slot) {
  if (!turn_ || std::get<1>(*turn_) != slot.layer) enter(slot.layer);
  Layer& layer = layers_[slot.layer];
  layer.finish();
  return bare_alias(layer.copies[slot.member].impl());
}

void Gatherer::release(Slot slot) {
  if (Layer& layer = layers_[slot.layer]; layer.keep_gathered) layer.drop();
}

void Gatherer::enter(std::size_t layer) {
  std::size_t before = layer;
  if (turn_) {
    before = std::get<1>(*turn_);
    const bool was_updated = !layers_[before].is_fresh();
    std::optional<std::size_t>& expected = successors_.try_emplace(*turn_, layer).first->second;
    if (expected && expected != layer && !layers_[*expected].keep_gathered) {
      layers_[*expected].drop();
    }
    if (was_updated || expected != layer) expected.reset();
    // Ops that stayed recorded would hold on to every layer's weights, and in the backward pass
    // they would all run before any whole gradient is scattered.
    run_recorded("the next layer's weights were gathered");
    if (!layers_[before].keep_gathered) layers_[before].drop();
  }
  turn_ = {before, layer, is_grad_enabled()};
  layers_[layer].finish();
  if (const auto next = successors_.find(*turn_); next != successors_.end() && next->second) {
    layers_[*next->second].start();
  }
}

}  // namespace tessera::nn
