#pragma once

#include <cstdint>

// `Prim::uniform` is Philox4x32-10 (Salmon et al., 2011). Its key is the two halves of the seed,
// and its counter the two halves of the position, then of the stream, low halves first. An f32 is
// the top 24 bits of word 0 over 2^24; an f64 is the top 53 bits of (word 0, word 1) over 2^53.
namespace tessera::expr::philox {

inline constexpr int kRounds = 10;
inline constexpr std::uint32_t kMultiplier0 = 0xD2511F53;
inline constexpr std::uint32_t kMultiplier1 = 0xCD9E8D57;
inline constexpr std::uint32_t kKeyStep0 = 0x9E3779B9;
inline constexpr std::uint32_t kKeyStep1 = 0xBB67AE85;

}  // namespace tessera::expr::philox
