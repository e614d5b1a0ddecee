#pragma once

#include "src/cpu/gemm.h"

// Processors that multiply bf16 itself do so at twice the rate of f32, or more. oneDNN reaches
// those instructions.
namespace tessera::cpu {

// For a product whose `c` is f32.
bool suits_bf16_units(const Product& product);

// On this thread alone.
void multiply_in_bf16_units(const Product& product);

}  // namespace tessera::cpu
