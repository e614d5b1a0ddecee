#include <tessera/compile.h>

#include <exception>
#include <mutex>

#include "src/compile/recorder.h"

namespace tessera::detail {
namespace {

// Eager ops would have run before the function threw, so tensors that it left behind get their
// values, unless those ops fail too.
void record(const std::function<void()>& body, compiler::Report& report) {
  compiler::Recorder recorder(report);
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  recorder.run({});
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

struct CompiledBase::State {
  explicit State(const CompileOptions& options) : options(options) {}

  const CompileOptions options;
  std::mutex mutex;
  compiler::Report last_call;
};

CompiledBase::CompiledBase(const CompileOptions& options)
    : state_(std::make_shared<State>(options)) {
  require(options.fuse || !options.strict, "compile: 'strict' needs 'fuse'");
}

void CompiledBase::record_and_run(const std::function<void()>& body) const {
  if (!state_->options.fuse) return body();
  if (compiler::Recorder* outer = compiler::Recorder::on_stack())
    return outer->record_inner(body, state_->options.strict);
  run_recorded("another compiled function began");
  compiler::Report report;
  record(body, report);
  const std::string objection =
      state_->options.strict ? report.objection() : report.inner_objection;
  {
    const std::lock_guard lock(state_->mutex);
    state_->last_call = std::move(report);
  }
  require(objection.empty(), "compile: not everything fused, and 'strict' is set: {}", objection);
}

std::string CompiledBase::explain() const {
  if (!state_->options.fuse) return "fusion is off\n";
  const std::lock_guard lock(state_->mutex);
  return state_->last_call.explain();
}

CompileStats CompiledBase::stats() const {
  const std::lock_guard lock(state_->mutex);
  return state_->last_call.stats();
}

}  // namespace tessera::detail
