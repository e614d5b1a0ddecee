#pragma once

#include <tessera/extend/array.h>

#include <functional>

namespace tessera::kernels {

// Is given each block of a result once, as soon as it is final, on the thread that made it.
using OnBlock = std::function<void(const Box& block)>;

// Pointwise work on a kernel's result, which costs least while that is in the cache. A kernel may
// ignore it, and its owner then does the work afterwards.
class Epilogue {
 public:
  // Takes the work on, for the whole row-major result seen as `shape`. Empty if it cannot be done
  // in blocks of that shape.
  virtual OnBlock claim(const Shape& shape) = 0;

  // After that: an array of that shape which the work will need, and which is best fetched while
  // the kernel computes. There may be none.
  Array wanted;

 protected:
  ~Epilogue() = default;
};

}  // namespace tessera::kernels
