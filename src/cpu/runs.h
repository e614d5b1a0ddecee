#pragma once

#include <tessera/dtype.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

// Moves runs of elements between arrays of any dtype and dense tiles, so that a kernel is compiled
// for its compute types only. Conversions are those of `Prim::cast`. Strides count elements.
namespace tessera::cpu {

// An output this large would only push its own inputs out of the caches, so it is written past
// them, which also spares reading its old contents.
constexpr bool deserves_streaming(std::int64_t output_bytes) { return output_bytes >= 8 << 20; }

// Makes this thread's streaming stores visible to other threads and processes.
inline void finish_streaming() { std::atomic_thread_fence(std::memory_order_seq_cst); }

// Both sides are dense.
void convert(void* to, DType to_dtype, const void* from, DType from_dtype, std::int64_t count);

// `memcpy` with streaming stores, for any alignment. `finish_streaming` must follow.
void stream_bytes(void* to, const void* from, std::int64_t count);

// Copies elements of `size` bytes. A stride of 0 repeats the source.
void copy_run(void* to, std::int64_t to_stride, const void* from, std::int64_t from_stride,
              std::int64_t size, std::int64_t count);

void read_run(void* tile, DType tile_dtype, const void* from, DType stored, std::int64_t stride,
              std::int64_t count);
void write_run(void* to, DType stored, std::int64_t stride, const void* tile, DType tile_dtype,
               std::int64_t count, bool streaming);

template <class T>
void read_run(T* tile, const void* from, DType stored, std::int64_t stride, std::int64_t count) {
  read_run(tile, dtype_of<T>(), from, stored, stride, count);
}

template <class T>
void write_run(void* to, DType stored, std::int64_t stride, const T* tile, std::int64_t count,
               bool streaming = false) {
  write_run(to, stored, stride, tile, dtype_of<T>(), count, streaming);
}

// The run itself where it is already dense and of type `T`, or else its copy in `tile`.
template <class T>
const T* view_run(T* tile, const void* from, DType stored, std::int64_t stride,
                  std::int64_t count) {
  if (stored == dtype_of<T>() && stride == 1) return static_cast<const T*>(from);
  read_run(tile, from, stored, stride, count);
  return tile;
}

}  // namespace tessera::cpu
