#include "src/dispatch/mode_stack.h"

#include "collectives/observer.h"
#include "src/dispatch/recording.h"

namespace tessera {
namespace {

// Passes on what the layers below report, to the modes and to whoever listened before.
class Relay final : public Observer {
 public:
  explicit Relay(Observer* outer) : outer_(outer) {}

  void on_collective(const Collective& collective) override {
    tell([&](Listener& listener) { listener.on_collective(collective); });
  }
  void on_exchange(const Exchange& exchange) override {
    tell([&](Listener& listener) { listener.on_exchange(exchange); });
  }
  void on_kernel(double flops) override {
    tell([&](Listener& listener) { listener.on_kernel(flops); });
  }

 private:
  template <class Event>
  void tell(const Event& event) {
    if (outer_ != nullptr) event(*outer_);
    for (Mode* mode : *this_thread_modes.listeners) event(*mode);
  }

  Observer* outer_;
};

// Compiling is not to change what a function sees.
bool is_shown(const StackedMode& stacked) { return stacked.place != Infrastructure::recorder; }

}  // namespace

[[gnu::tls_model("initial-exec")]] constinit thread_local ModeStack this_thread_modes;
[[gnu::tls_model("initial-exec")]] constinit thread_local Recording* this_thread_recording =
    nullptr;

struct detail::StackScope::Frame {
  void activate() const { this_thread_modes = {modes.data(), modes.size(), &listeners}; }

  ModeStack before = this_thread_modes;
  std::vector<StackedMode> modes = {before.modes, before.modes + before.depth};
  std::vector<Mode*> listeners;
  std::optional<Relay> relay;
};

detail::StackScope::StackScope() : frame_(std::make_unique<Frame>()) {
  if (frame_->before.listeners != nullptr) {
    frame_->listeners = *frame_->before.listeners;
  } else {
    frame_->relay.emplace(Observer::current());
  }
}

detail::StackScope::~StackScope() { this_thread_modes = frame_->before; }

ModeScope::ModeScope(Mode& mode) {
  frame_->modes.push_back({&mode, std::nullopt});
  frame_->listeners.push_back(&mode);
  frame_->activate();
}

ModeScope::ModeScope(Mode& mode, Infrastructure place) {
  std::vector<StackedMode>& modes = frame_->modes;
  const auto above = std::find_if(modes.begin(), modes.end(),
                                  [&](const StackedMode& other) { return other.place <= place; });
  require(above == modes.end() || above->place != place,
          "there is an infrastructure mode of this kind already, and there can be only one");
  modes.insert(above, {&mode, place});
  frame_->listeners.push_back(&mode);
  frame_->activate();
}

PopMode::PopMode() : mode_(current_mode()) {
  require(mode_ != nullptr, "PopMode: no mode is active");
  std::vector<StackedMode>& modes = frame_->modes;
  modes.erase(std::find_if(modes.rbegin(), modes.rend(), is_shown).base() - 1);
  std::erase(frame_->listeners, mode_);
  frame_->activate();
}

DisableModes::DisableModes() {
  frame_->modes.clear();
  frame_->listeners.clear();
  frame_->activate();
}

Mode* current_mode() {
  const std::vector<Mode*> modes = mode_stack();
  return modes.empty() ? nullptr : modes[0];
}

std::vector<Mode*> mode_stack() {
  std::vector<Mode*> modes;
  for (std::size_t i = this_thread_modes.depth; i > 0; --i) {
    if (const StackedMode& stacked = this_thread_modes.modes[i - 1]; is_shown(stacked))
      modes.push_back(stacked.mode);
  }
  return modes;
}

}  // namespace tessera
