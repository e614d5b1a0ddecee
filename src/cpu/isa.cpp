#include "src/cpu/isa.h"

#include <hwy/targets.h>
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

Isa supported_isa() {
  const std::int64_t targets = hwy::SupportedTargets();
  return targets & HWY_AVX3 ? Isa::avx512 : targets & HWY_AVX2 ? Isa::avx2 : Isa::portable;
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
