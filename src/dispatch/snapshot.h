#pragma once

#include "src/dispatch/tensor_impl.h"

namespace tessera {

// A tensor's values as they are now, without history. It shares the tensor's memory until that is
// about to be written to, and copies it then.
class Snapshot {
 public:
  explicit Snapshot(const TensorImpl& tensor);
  ~Snapshot();
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  const Tensor& tensor() const;

  // Comes before every write.
  static void move_out_of(const Storage& storage);

 private:
  Tensor tensor_;
  std::uint64_t version_;
};

}  // namespace tessera
