#include "src/cpu/runs.h"

#define HWY_TARGET_INCLUDE "src/cpu/runs.cpp"
#include "src/cpu/simd.h"
#include "src/expr/program.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

// Elements in the buffers between two steps.
constexpr int64_t kChunk = 512;

using Converter = void (*)(void* to, const void* from, int64_t count);

// Bools are handled as bytes, which compilers vectorise.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

template <class To, class From>
void convert_plainly(void* to, const void* from, int64_t count) {
  auto* out = static_cast<Stored<To>*>(to);
  const auto* in = static_cast<const Stored<From>*>(from);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<To, bool>) {
      out[i] = in[i] != 0 ? 1 : 0;
    } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
      out[i] = static_cast<To>(std::abs(in[i]) < From{0x1p63} ? in[i] : From{-0x1p63});
    } else {
      out[i] = static_cast<To>(in[i]);  // NOLINT(bugprone-signed-char-misuse)
    }
  }
}

template <Vec<float> (*load_halves)(const std::uint16_t*)>
void widen_halves(void* to, const void* from, int64_t count) {
  auto* out = static_cast<float*>(to);
  const auto* in = static_cast<const std::uint16_t*>(from);
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) store(load_halves(in + i), out + i);
  if (i == count) return;
  std::uint16_t tail[kLanes<float>] = {};
  std::memcpy(tail, in + i, (count - i) * sizeof(*in));
  store_first(load_halves(tail), out + i, count - i);
}

template <void (*store_halves)(Vec<float>, std::uint16_t*)>
void narrow_to_halves(void* to, const void* from, int64_t count) {
  auto* out = static_cast<std::uint16_t*>(to);
  const auto* in = static_cast<const float*>(from);
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) store_halves(load(in + i), out + i);
  if (i == count) return;
  std::uint16_t tail[kLanes<float>];
  store_halves(load_first(in + i, count - i), tail);
  std::memcpy(out + i, tail, (count - i) * sizeof(*out));
}

void narrow_to_bf16(void* to, const void* from, int64_t count) {
  auto* out = static_cast<std::uint16_t*>(to);
  const auto* in = static_cast<const float*>(from);
  int64_t i = 0;
  for (; i + 2 * kLanes<float> <= count; i += 2 * kLanes<float>)
    store_bf16_pair(load(in + i), load(in + i + kLanes<float>), out + i);
  narrow_to_halves<store_bf16>(out + i, in + i, count - i);
}

template <class From>
Converter to_compute_type(DType to) {
  switch (to) {
    case f64:
      return convert_plainly<double, From>;
    case f32:
      return convert_plainly<float, From>;
    case i64:
      return convert_plainly<int64_t, From>;
    default:
      return convert_plainly<bool, From>;
  }
}

// Any conversion is at most three steps: to the source's compute type, on to the target's, and
// down to the target.
Converter step_between(DType to, DType from) {
  switch (from) {
    case f16:
      return widen_halves<load_f16>;
    case bf16:
      return widen_halves<load_bf16>;
    case i32:
      return convert_plainly<int64_t, std::int32_t>;
    case i16:
      return convert_plainly<int64_t, std::int16_t>;
    case i8:
      return convert_plainly<int64_t, std::int8_t>;
    case u8:
      return convert_plainly<int64_t, std::uint8_t>;
    default:
      break;
  }
  switch (to) {
    case f16:
      return narrow_to_halves<store_f16>;
    case bf16:
      return narrow_to_bf16;
    case i32:
      return convert_plainly<std::int32_t, int64_t>;
    case i16:
      return convert_plainly<std::int16_t, int64_t>;
    case i8:
    case u8:
      return convert_plainly<std::uint8_t, int64_t>;
    default:
      break;
  }
  switch (from) {
    case f64:
      return to_compute_type<double>(to);
    case f32:
      return to_compute_type<float>(to);
    case i64:
      return to_compute_type<int64_t>(to);
    default:
      return to_compute_type<std::uint8_t>(to);
  }
}

void convert(void* to, DType to_dtype, const void* from, DType from_dtype, int64_t count) {
  if (to_dtype == from_dtype) {
    std::memmove(to, from, count * size_of(to_dtype));
    return;
  }
  const DType widened = expr::compute_type(from_dtype);
  const DType wanted = expr::compute_type(to_dtype);
  const DType next = from_dtype != widened ? widened : from_dtype != wanted ? wanted : to_dtype;
  const Converter step = step_between(next, from_dtype);
  if (next == to_dtype) return step(to, from, count);

  alignas(64) std::byte buffer[kChunk * 8];
  for (int64_t i = 0; i < count; i += kChunk) {
    const int64_t length = std::min(kChunk, count - i);
    step(buffer, static_cast<const std::byte*>(from) + i * size_of(from_dtype), length);
    convert(static_cast<std::byte*>(to) + i * size_of(to_dtype), to_dtype, buffer, next, length);
  }
}

void stream_bytes(void* to, const void* from, int64_t count) {
  constexpr int64_t kLine = 64;
  auto* out = static_cast<std::uint8_t*>(to);
  const auto* in = static_cast<const std::uint8_t*>(from);
  int64_t i = 0;
  if (HWY_TARGET != HWY_SCALAR) {
    i = std::min<int64_t>(count, -reinterpret_cast<std::uintptr_t>(out) % kLine);
    if (i > 0) std::memcpy(out, in, i);
    for (; i + kLine <= count; i += kLine) {
      for (int64_t j = 0; j < kLine; j += kLanes<std::uint8_t>)
        stream(load(in + i + j), out + i + j);
    }
  }
  if (i < count) std::memcpy(out + i, in + i, count - i);
}

template <class T>
void copy_elements(void* to, int64_t to_stride, const void* from, int64_t from_stride,
                   int64_t count) {
  using Word [[gnu::may_alias]] = T;
  auto* out = static_cast<Word*>(to);
  const auto* in = static_cast<const Word*>(from);
  int64_t i = 0;
  if (to_stride == 1 && from_stride == 0 && count >= kLanes<T>) {
    const auto repeated = splat<T>(*in);
    for (; i + kLanes<T> < count; i += kLanes<T>) store<T>(repeated, out + i);
    return store<T>(repeated, out + count - kLanes<T>);
  }
#pragma GCC unroll 4
  for (; i < count; ++i) out[i * to_stride] = in[i * from_stride];
}

void copy_run(void* to, int64_t to_stride, const void* from, int64_t from_stride, int64_t size,
              int64_t count) {
  if (to_stride == 1 && from_stride == 1) {
    std::memcpy(to, from, count * size);
    return;
  }
  switch (size) {
    case 1:
      return copy_elements<std::uint8_t>(to, to_stride, from, from_stride, count);
    case 2:
      return copy_elements<std::uint16_t>(to, to_stride, from, from_stride, count);
    case 4:
      return copy_elements<std::uint32_t>(to, to_stride, from, from_stride, count);
    default:
      return copy_elements<std::uint64_t>(to, to_stride, from, from_stride, count);
  }
}

}  // namespace
}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {
namespace {

using HWY_NAMESPACE::kChunk;

const auto best_convert = TESSERA_BEST(convert);
const auto best_stream_bytes = TESSERA_BEST(stream_bytes);
const auto best_copy_run = TESSERA_BEST(copy_run);

}  // namespace

void convert(void* to, DType to_dtype, const void* from, DType from_dtype, std::int64_t count) {
  best_convert(to, to_dtype, from, from_dtype, count);
}

void stream_bytes(void* to, const void* from, std::int64_t count) {
  best_stream_bytes(to, from, count);
}

void copy_run(void* to, std::int64_t to_stride, const void* from, std::int64_t from_stride,
              std::int64_t size, std::int64_t count) {
  best_copy_run(to, to_stride, from, from_stride, size, count);
}

void read_run(void* tile, DType tile_dtype, const void* from, DType stored, std::int64_t stride,
              std::int64_t count) {
  const std::int64_t size = size_of(stored);
  if (tile_dtype == stored) return copy_run(tile, 1, from, stride, size, count);
  if (stride == 1) return convert(tile, tile_dtype, from, stored, count);

  alignas(64) std::byte buffer[kChunk * 8];
  for (std::int64_t i = 0; i < count; i += kChunk) {
    const std::int64_t length = std::min(kChunk, count - i);
    copy_run(buffer, 1, static_cast<const std::byte*>(from) + i * stride * size, stride, size,
             length);
    convert(static_cast<std::byte*>(tile) + i * size_of(tile_dtype), tile_dtype, buffer, stored,
            length);
  }
}

void write_run(void* to, DType stored, std::int64_t stride, const void* tile, DType tile_dtype,
               std::int64_t count, bool streaming) {
  const std::int64_t size = size_of(stored);
  streaming = streaming && stride == 1;
  if (tile_dtype == stored) {
    return streaming ? stream_bytes(to, tile, count * size)
                     : copy_run(to, stride, tile, 1, size, count);
  }
  if (stride == 1 && !streaming) return convert(to, stored, tile, tile_dtype, count);

  alignas(64) std::byte buffer[kChunk * 8];
  for (std::int64_t i = 0; i < count; i += kChunk) {
    const std::int64_t length = std::min(kChunk, count - i);
    convert(buffer, stored, static_cast<const std::byte*>(tile) + i * size_of(tile_dtype),
            tile_dtype, length);
    write_run(static_cast<std::byte*>(to) + i * stride * size, stored, stride, buffer, stored,
              length, streaming);
  }
}

}  // namespace tessera::cpu
#endif
