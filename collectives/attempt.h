#pragma once

#include <tessera/mesh.h>

#include <functional>
#include <optional>
#include <string>

// What the ranks of a job tell each other about their work. All of them make each call.
namespace tessera {

// The greatest of the ranks' values.
double greatest_of_ranks(double value);

// Whether all ranks give the same value.
bool ranks_agree_on(std::uint64_t value);

// Runs `work`. If it throws on any rank, every rank gets the message, and they are in step again.
std::optional<std::string> attempt(const std::function<void()>& work);

}  // namespace tessera
