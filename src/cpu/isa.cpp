#include "src/cpu/isa.h"

#include <tessera/error.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string_view>

namespace tessera::cpu {
namespace {

std::string_view setting() {
  const char* text = std::getenv("TESSERA_CPU_ISA");
  return text ? text : "";
}

std::optional<Isa> allowed_isa() {
  const std::string_view name = setting();
  if (name.empty() || name == "avx512") return Isa::avx512;
  if (name == "avx2") return Isa::avx2;
  if (name == "portable") return Isa::portable;
  return std::nullopt;
}

// Highway's own test is in its library, which spends milliseconds timing the clock as it loads.
Isa supported_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    return Isa::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return Isa::avx2;
  }
#endif
  return Isa::portable;
}

}  // namespace

Isa chosen_isa() {
  static const Isa isa = std::min(supported_isa(), allowed_isa().value_or(Isa::portable));
  return isa;
}

void check_isa_setting() {
  static const bool is_known = allowed_isa().has_value();
  if (!is_known) fail("TESSERA_CPU_ISA is '{}': use avx512, avx2 or portable", setting());
}

}  // namespace tessera::cpu
