#include "saver.h"

#include <tessera/run.h>

#include <algorithm>

namespace ts = tessera;

namespace {

// The setting of a config.json that has this position.
std::string_view setting_at(std::string_view json, std::size_t position) {
  json.remove_prefix(json.rfind('\n', position - 1) + 3);
  return json.substr(0, json.find_first_of(",\n"));
}

}  // namespace

Saver::Saver(const Options& options, const ts::models::LanguageModel& model,
             ts::nn::Optimizer& optimizer, Data& data)
    : options_(options),
      config_(ts::models::config_json(model.config())),
      data_(data.fingerprint()) {
  if (!options.checkpoint) return;
  state_.add("model", model.parameters().named()).add("optimizer", optimizer.state());
  state_.add("config", &config_).add("data.fingerprint", &data_);
  data.add_to(state_);
  checkpoints_.emplace(*options.checkpoint, ts::CheckpointsOptions(), ts::CallSite::here());
}

std::int64_t Saver::resume() {
  if (!checkpoints_) return 0;
  if (const std::optional<ts::Checkpoint> latest = checkpoints_->latest()) {
    const std::string saved =
        ts::models::config_json(ts::models::parse_config(latest->text("config")));
    if (saved != config_) {
      const std::size_t same =
          std::mismatch(saved.begin(), saved.end(), config_.begin(), config_.end()).first -
          saved.begin();
      ts::fail(
          "'{}' holds another model, with {} where this run has {}: give the same sizes, or "
          "another --checkpoint",
          *options_.checkpoint, setting_at(saved, same), setting_at(config_, same));
    }
    ts::require(latest->text("data.fingerprint") == data_,
                "'{}' was trained on other data, {}, and this run has {}: give the same --data, or "
                "another --checkpoint",
                *options_.checkpoint, latest->text("data.fingerprint"), data_);
  }
  ts::stop_requested();  // From here on, SIGTERM waits for the end of the step.
  return checkpoints_->resume(state_).value_or(0);
}

bool Saver::step_done(std::int64_t step) {
  if (!checkpoints_) return true;
  const bool stops = ts::stop_requested();
  const bool is_last = stops || step == options_.steps;
  if (is_last || step % options_.save_every == 0) checkpoints_->save(step, state_);
  if (is_last) checkpoints_->wait();
  if (stops) ts::println("Stopped at step {}, which is saved in '{}'.", step, *options_.checkpoint);
  return !stops;
}
