#include "src/compile/surroundings.h"

#include "src/dispatch/history.h"
#include "src/dispatch/mode_stack.h"
#include "src/dispatch/recording.h"
#include "src/layout/late_caller.h"

namespace tessera::compiler {
namespace {

std::span<const StackedMode> active_modes() {
  return {this_thread_modes.modes, this_thread_modes.depth};
}

void run_under(std::span<Mode* const> modes, const std::function<void()>& body) {
  if (modes.empty()) return body();
  const ModeScope scope(*modes[0]);
  run_under(modes.subspan(1), body);
}

}  // namespace

Surroundings::Surroundings()
    : scope_(Scope::current()), is_compiled_(this_thread_recording != nullptr) {
  for (const StackedMode& each : active_modes()) {
    if (!each.place) modes_.push_back({each.mode, each.mode->lifetime(), each.mode->stand_in()});
  }
}

void Surroundings::enter(const std::function<void()>& body) const {
  std::vector<Mode*> users;
  for (const Kept& kept : modes_) {
    const bool is_alive = !kept.lifetime.expired();
    require(is_alive || kept.stand_in,
            "a mode that was active in the forward pass has been destroyed: keep it until the "
            "backward pass, or give it a `stand_in`");
    users.push_back(is_alive ? kept.mode : kept.stand_in.get());
  }
  std::vector<StackedMode> below;
  for (const StackedMode& each : active_modes()) {
    if (each.place && each.place != Infrastructure::recorder) below.push_back(each);
  }
  const bool has_listeners = this_thread_modes.listeners != nullptr;
  std::vector<Mode*> listeners =
      has_listeners ? *this_thread_modes.listeners : std::vector<Mode*>();
  for (Mode* mode : users) std::erase(listeners, mode);

  const Replaced stack(this_thread_modes,
                       {below.data(), below.size(), has_listeners ? &listeners : nullptr});
  const RecordingScope unrecorded(nullptr);
  const SuspendCaller no_caller;
  const SuspendScopes no_scopes;
  std::optional<Scope> scope;
  if (!scope_.empty()) scope.emplace(scope_);
  run_under(users, body);
}

}  // namespace tessera::compiler
