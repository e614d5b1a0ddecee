#pragma once

// Instructions that C++ cannot spell. With these, kernels need none of the toolkit's headers.
namespace tessera::cuda {

inline float f16_to_f32(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline unsigned short f32_to_f16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

inline unsigned short f32_to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// One store to global memory, which is aligned to its size.
template <int kCount>
void store_words(unsigned* to, const unsigned* words) {
  if constexpr (kCount == 4) {
    __stwb(reinterpret_cast<uint4*>(to), uint4{words[0], words[1], words[2], words[3]});
  } else if constexpr (kCount == 2) {
    __stwb(reinterpret_cast<uint2*>(to), uint2{words[0], words[1]});
  } else {
    *to = words[0];
  }
}

}  // namespace tessera::cuda
