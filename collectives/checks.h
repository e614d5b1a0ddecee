#pragma once

#include <functional>
#include <optional>
#include <string>

namespace tessera {

// Called before values leave for the user's hands. Waits for the device and for the cross-rank
// checks that are still open, and throws if one failed or a kernel met bad data.
void check_before_read();

// The message of what `work` throws, if it does.
std::optional<std::string> failure_of(const std::function<void()>& work);

// Once ranks have disagreed, every collective throws. If all ranks then call this, they go on as a
// new job; what was on its way between them is lost.
void restart_job();

}  // namespace tessera
