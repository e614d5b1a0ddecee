#pragma once

#include <tessera/extend/listener.h>
#include <tessera/extend/op.h>

#include <memory>
#include <vector>

/// Modes watch and change what every op does. Each thread has a stack of them, and all ranks must
/// use modes that agree on the collectives.
namespace tessera {

/// Sees each op that its thread calls, those of the backward pass too, and hears of the kernels and
/// collectives that follow from them.
class Mode : public Listener {
 public:
  /// May answer with results of its own, change `call`, or pass it on with `dispatch(call)`. Only
  /// the modes below are active in here. Gradients follow the ops that it really calls.
  ///
  /// The schema holds whatever it does: its answer to a call with `out` is stored there, and its
  /// answer to a view must be a view of the argument.
  virtual Tensors on_op(Call& call) { return dispatch(call); }

  /// A mode that does the same as this one. `recompute` uses it to run a function again after this
  /// one has been destroyed, which without it is an error.
  virtual std::shared_ptr<Mode> stand_in() const { return nullptr; }

  /// Expires with this object.
  std::weak_ptr<const void> lifetime() {
    if (!life_.token) life_.token = std::make_shared<char>();
    return life_.token;
  }

 private:
  // A copy of a mode has a life of its own.
  struct Life {
    Life() = default;
    Life(const Life& /*other*/) {}
    Life& operator=(const Life& /*other*/) { return *this; }  // NOLINT(*-self-assignment)

    std::shared_ptr<const void> token;
  } life_;
};

/// The places below all users' modes, from the top down. Each holds at most one mode.
enum class Infrastructure : std::uint8_t { recorder, shadow, nan, ops, flops, comm, profile };

namespace detail {

/// Gives this thread another stack while it lives.
class StackScope {
 public:
  StackScope(const StackScope&) = delete;
  StackScope& operator=(const StackScope&) = delete;

 protected:
  struct Frame;

  StackScope();
  ~StackScope();

  std::unique_ptr<Frame> frame_;
};

}  // namespace detail

/// Puts a mode on top of this thread's stack while it lives.
class ModeScope : detail::StackScope {
 public:
  explicit ModeScope(Mode& mode);
  /// In a fixed place instead. Throws if that has a mode.
  ModeScope(Mode& mode, Infrastructure place);
};

/// Takes the current mode off the stack while it lives. Throws if there is none.
class PopMode : detail::StackScope {
 public:
  PopMode();

  /// The one that it took off.
  Mode& mode() const { return *mode_; }

 private:
  Mode* mode_;
};

/// No mode sees or hears anything while it lives.
class DisableModes : detail::StackScope {
 public:
  DisableModes();
};

/// The mode that would see the next op first, or null.
Mode* current_mode();

/// The modes that would see the next op, in that order.
std::vector<Mode*> mode_stack();

}  // namespace tessera
