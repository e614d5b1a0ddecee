// Activation checkpointing. The first run records the ordinary history, but its nodes keep claims
// in place of tensors. The first claim that a gradient needs runs the function again, which saves
// the same tensors in the same order; the history of that run is thrown away.
#include <tessera/compile.h>
#include <tessera/gradients.h>

#include <unordered_map>

#include "src/compile/surroundings.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/history.h"
#include "src/dispatch/snapshot.h"
#include "src/dispatch/views.h"

namespace tessera {
namespace {

using Function = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

constexpr std::string_view kOtherCourse =
    "it took another course the second time: it must not depend on anything that has changed";

// One call of `recompute`, which lives as long as a node has a claim on it.
struct Region {
  struct Input {
    SavedTensor saved;
    Edge edge;
    Tensor as_given;  // For a wrapper or an undefined tensor.
  };
  struct Slot {
    Spec spec;
    bool is_claimed = true;
    std::unique_ptr<Snapshot> values = {};
  };
  struct Read {
    std::weak_ptr<Storage> storage;
    std::uint64_t version;
    Spec spec;
  };

  std::vector<Tensor> run(const std::vector<Tensor>& arguments, Rerun& run);
  void repeat();

  Function function;
  CallSite site;
  compiler::Surroundings surroundings;
  std::vector<Input> inputs = {};
  std::vector<Slot> slots = {};
  std::vector<Generator> draws = {};
  // The memory that the function read and did not make.
  std::unordered_map<const Storage*, Read> reads = {};
  bool is_running = false;
};

class Claim {
 public:
  Claim(std::shared_ptr<Region> region, std::size_t slot)
      : region_(std::move(region)), slot_(slot) {}
  ~Claim() {
    region_->slots[slot_].is_claimed = false;
    region_->slots[slot_].values.reset();
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  Tensor redeem() const {
    if (!region_->slots[slot_].values) region_->repeat();
    return region_->slots[slot_].values->tensor();
  }

 private:
  std::shared_ptr<Region> region_;
  std::size_t slot_;
};

class FirstRun final : public Rerun {
 public:
  explicit FirstRun(std::shared_ptr<Region> region) : region_(std::move(region)) {}

  std::shared_ptr<const Remake> save(const TensorImpl& tensor) override {
    region_->slots.push_back({tensor.spec});
    const auto claim = std::make_shared<Claim>(region_, region_->slots.size() - 1);
    return std::make_shared<const Remake>([claim] { return claim->redeem(); });
  }
  Generator draw(Generator& generator) override {
    const Replaced outside(this_thread_rerun, outer_);
    return region_->draws.emplace_back(next_draw(generator));
  }
  void note_read(const TensorImpl& operand) override {
    const std::shared_ptr<Storage>& storage = operand.local.storage();
    Region::Read& read = region_->reads[storage.get()];
    if (read.storage.expired()) read = {storage, storage->version, operand.spec};
    if (outer_ != nullptr) outer_->note_read(operand);
  }
  bool is_repeat() const override { return outer_ != nullptr && outer_->is_repeat(); }

 private:
  std::shared_ptr<Region> region_;
  Rerun* outer_ = this_thread_rerun;
};

class SecondRun final : public Rerun {
 public:
  explicit SecondRun(Region& region) : region_(region) {}

  std::shared_ptr<const Remake> save(const TensorImpl& tensor) override {
    require(saved_ < region_.slots.size(), "{}", kOtherCourse);
    Region::Slot& slot = region_.slots[saved_++];
    require(slot.spec->shape == tensor.spec->shape && slot.spec->dtype == tensor.spec->dtype,
            "{} (it saved {}, and now {})", kOtherCourse, *slot.spec, *tensor.spec);
    if (slot.is_claimed) slot.values = std::make_unique<Snapshot>(tensor);
    return nothing_;
  }
  Generator draw(Generator& /*generator*/) override {
    require(drawn_ < region_.draws.size(), "{}", kOtherCourse);
    return region_.draws[drawn_++];
  }
  void note_read(const TensorImpl& /*operand*/) override {}
  bool is_repeat() const override { return true; }

  bool is_complete() const {
    return saved_ == region_.slots.size() && drawn_ == region_.draws.size();
  }

 private:
  Region& region_;
  std::size_t saved_ = 0;
  std::size_t drawn_ = 0;
  const std::shared_ptr<const Remake> nothing_ = std::make_shared<const Remake>([]() -> Tensor {
    fail("this tensor was made by the second run of a recomputed function, and has no gradient");
  });
};

// Both runs go through here, so that a compiled one is fused alike each time.
std::vector<Tensor> Region::run(const std::vector<Tensor>& arguments, Rerun& run) {
  const Replaced running(is_running, true);
  const Replaced inside(this_thread_rerun, &run);
  const Replaced outside_any_node(this_thread_differentiated, nullptr);
  const GradMode recorded(true);
  std::vector<Tensor> results;
  surroundings.enter([&] {
    if (!surroundings.is_compiled()) {
      results = function(arguments);
      return;
    }
    // A resolved copy that the first run left would change the plans of the second.
    std::vector<Tensor> fresh = arguments;
    for (Tensor& each : fresh) {
      if (!each.defined() || each.impl().wrapper || !each.layout().pending()) continue;
      each = with_history(each, each.impl().edge);
      each.impl().cache.reset();
    }
    results = compile(std::ref(function))(fresh);
  });
  return results;
}

void Region::repeat() {
  try {
    require(!is_running, "a backward pass inside it cannot go through its own ops");
    for (const auto& [address, read] : reads) {
      const std::shared_ptr<Storage> storage = read.storage.lock();
      require(!storage || storage->version == read.version,
              "it reads {}, which was changed in place after the forward pass", *read.spec);
    }
    std::vector<Tensor> arguments;
    for (const Input& input : inputs) {
      require(!input.saved.was_changed(),
              "input {} was changed in place after it was saved: write to a clone() instead",
              arguments.size());
      arguments.push_back(input.saved.defined() ? with_history(input.saved.values(), input.edge)
                                                : input.as_given);
    }
    SecondRun second(*this);
    run(arguments, second);
    require(second.is_complete(), "{}", kOtherCourse);
  } catch (const Error& error) {
    for (Slot& slot : slots) slot.values.reset();
    fail("the function that `recompute` was given at {}: {}", site, error.what());
  }
}

}  // namespace

std::vector<Tensor> recompute(Function function, const std::vector<Tensor>& inputs, CallSite site) {
  require(function != nullptr, "recompute: the function is empty ({})", site);
  if (!is_grad_enabled()) return function(inputs);
  run_recorded({});
  const auto region = std::make_shared<Region>(Region{std::move(function), site, {}});
  for (const Tensor& input : inputs) {
    if (!input.defined() || input.impl().wrapper) {
      region->inputs.push_back({{}, {}, input});
    } else {
      const TensorImpl& given = up_to_date(input);
      region->inputs.push_back({{given, given}, given.edge, {}});
    }
  }
  FirstRun first(region);
  std::vector<Tensor> results = region->run(inputs, first);
  for (const Tensor& result : results) {
    if (result.defined()) region->reads.erase(result.impl().local.storage().get());
  }
  // What the function writes to itself, such as running statistics, may go on changing.
  std::erase_if(region->reads, [](const auto& entry) {
    const std::shared_ptr<Storage> storage = entry.second.storage.lock();
    return !storage || storage->version != entry.second.version;
  });
  return results;
}

Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input,
                 CallSite site) {
  require(function != nullptr, "recompute: the function is empty ({})", site);
  const auto of_list = [function = std::move(function)](const std::vector<Tensor>& inputs) {
    return std::vector{function(inputs[0])};
  };
  return recompute(Function(of_list), std::vector{input}, site)[0];
}

}  // namespace tessera
