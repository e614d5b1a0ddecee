#pragma once

#include <cstdint>

namespace tessera::cpu {

// The instruction sets that kernels are built for, from the least capable.
enum class Isa : std::uint8_t { portable, avx2, avx512 };

// The best one that this processor has and that TESSERA_CPU_ISA allows.
Isa chosen_isa();

// Throws if TESSERA_CPU_ISA names none. `chosen_isa` cannot: it runs while the library loads.
void check_isa_setting();

// The build of a function that suits `chosen_isa`. Those that this architecture lacks are null.
template <class Function>
Function* best_of(Function* baseline, decltype(baseline) avx2, decltype(baseline) avx512) {
  if (avx512 && chosen_isa() >= Isa::avx512) return avx512;
  if (avx2 && chosen_isa() >= Isa::avx2) return avx2;
  return baseline;
}

}  // namespace tessera::cpu
