#pragma once

#include <tessera/tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

namespace tessera {

struct CompileOptions {
  /// Off, the function runs op by op, as if it had not been compiled.
  bool fuse = true;
  /// A call throws if any op but a view stays outside the groups, or if recording is interrupted.
  bool strict = false;
};

/// What a call of a compiled function did, forward.
struct CompileStats {
  /// Ops that were recorded, and those among them that were repeated or not needed.
  int recorded = 0;
  int removed = 0;
  /// Groups of pointwise ops. Each is one pass over memory.
  int groups = 0;
  /// Recorded ops that ran by themselves, views aside.
  int unfused = 0;
  /// How often what had been recorded had to run before the function returned, or an op could not
  /// be recorded.
  int interruptions = 0;
};

/// How many different programs this process has built for fused groups and their gradients.
std::int64_t fused_programs_built();

namespace detail {

/// The part of a compiled function that does not depend on its type.
class CompiledBase {
 public:
  /// The last call's graph: its groups, what they are specialised on, its collectives, and why
  /// other ops were left out. It sends nothing.
  std::string explain() const;
  /// The same in numbers.
  CompileStats stats() const;

 protected:
  explicit CompiledBase(const CompileOptions& options);

  void record_and_run(const std::function<void()>& body) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace detail

/// What `compile` returns. Copies share their report of the last call.
template <class Function>
class Compiled : public detail::CompiledBase {
 public:
  Compiled(Function function, const CompileOptions& options)
      : CompiledBase(options), function_(std::move(function)) {}

  /// Calls the function, and returns once every tensor that it made has its values.
  template <class... Args>
  auto operator()(Args&&... args) const {
    const auto call = [&] { return std::invoke(function_, std::forward<Args>(args)...); };
    if constexpr (std::is_void_v<decltype(call())>) {
      record_and_run(std::ref(call));
    } else {
      std::optional<decltype(call())> result;
      record_and_run([&] { result.emplace(call()); });
      return *std::move(result);
    }
  }

 private:
  mutable Function function_;
};

/// A function with the same results and gradients, up to rounding, in fewer passes over memory and
/// fewer collectives. `function` runs on every call, with its ops recorded, so it may capture,
/// branch on and return anything. Inside it all ranks must keep and read the same tensors.
template <class Function>
Compiled<Function> compile(Function function, const CompileOptions& options = {}) {
  return {std::move(function), options};
}

}  // namespace tessera
