#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <string_view>

namespace tessera {

// Folds `value` into a running hash. Ranks compare these, so nothing here depends on addresses.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  const std::uint64_t product = (std::rotl(hash, 23) ^ (value + 1)) * 0x9e3779b97f4a7c15ULL;
  return product ^ (product >> 29);
}

inline std::uint64_t hash_bytes(std::string_view bytes) {
  return std::hash<std::string_view>()(bytes);
}

template <class Integers>
std::uint64_t mix_all(std::uint64_t hash, const Integers& values) {
  for (const auto value : values) hash = mix(hash, static_cast<std::uint64_t>(value));
  return mix(hash, values.size());
}

}  // namespace tessera
