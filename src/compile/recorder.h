#pragma once

#include <unordered_map>

#include "src/compile/report.h"
#include "src/dispatch/mode_stack.h"
#include "src/dispatch/recording.h"

namespace tessera::compiler {

// While it lives, this thread's ops are answered with promises. What it cannot be sure of it runs
// at once, after all that came before.
class Recorder final : public Mode, public Recording {
 public:
  explicit Recorder(Report& report);
  // Tensors that it still owes a value throw when they are used.
  ~Recorder() override;
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  Tensors on_op(Call& call) override;
  // An empty cause stands for the function's return.
  void run(std::string_view cause) override;

  // Whether this thread's ops reach one.
  static bool is_on_stack();

 private:
  // Why a call cannot be recorded; empty if it can.
  std::string_view obstacle_to(const Call& call) const;
  Tensors record(Call& call);
  bool is_unaliased_promise(const Tensor& tensor) const;
  bool record_overwrite(Call& call);
  int number_of(const Tensor& operand, bool is_like);
  TensorImpl& as_planned(const Tensor& operand);
  void break_promises();

  Report& report_;
  Trace trace_;
  std::unordered_map<const TensorImpl*, int> inputs_;
  // Stand-ins for the resolved copies that recorded ops will leave with pending tensors.
  std::unordered_map<const TensorImpl*, Tensor> resolved_;
  ModeScope mode_scope_;
  RecordingScope recording_scope_;
  // The modes that see ops as they run.
  ModeStack below_;
};

}  // namespace tessera::compiler
