#pragma once

#include <unordered_map>

#include "src/compile/report.h"
#include "src/compile/resolutions.h"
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

  // The one that this thread's ops reach, or null.
  static Recorder* on_stack();
  // Runs a compiled function whose ops become part of this graph.
  void record_inner(const std::function<void()>& body, bool is_strict);

 private:
  // Why a call cannot be recorded; empty if it can.
  std::string_view obstacle_to(const Call& call) const;
  Tensors record(Call& call);
  Tensor record_move(const Call& call);
  void object(std::string objection);
  bool is_unaliased_promise(const Tensor& tensor) const;
  bool record_overwrite(Call& call);
  int number_of(const Tensor& operand, bool is_like);
  std::shared_ptr<const Plan> plan_for(const Call& call);
  void break_promises();

  Report& report_;
  Trace trace_;
  // Whether a strict function runs inside this one, and whether one ever has.
  bool is_in_strict_ = false;
  bool has_met_strict_ = false;
  std::unordered_map<const TensorImpl*, int> inputs_;
  Resolutions resolutions_{trace_};
  ModeScope mode_scope_;
  RecordingScope recording_scope_;
  // The modes that see ops as they run.
  ModeStack below_;
};

}  // namespace tessera::compiler
