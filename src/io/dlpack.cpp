#include <dlpack/dlpack.h>
#include <tessera/buffers.h>
#include <tessera/dlpack.h>

#include <cstdlib>

#include "collectives/checks.h"
#include "src/array/backend.h"
#include "src/dispatch/caller.h"
#include "src/dispatch/views.h"

namespace tessera {
namespace {

// Headers before 0.8 have no name for it.
constexpr std::uint8_t kBoolCode = 6;

DLDataType type_of(DType dtype) {
  std::uint8_t code = is_floating(dtype) ? kDLFloat : kDLInt;
  if (dtype == bf16) code = kDLBfloat;
  if (dtype == u8) code = kDLUInt;
  if (dtype == boolean) code = kBoolCode;
  return {code, static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_for(const DLDataType& type) {
  for (const DType dtype : kDTypes) {
    const DLDataType own = type_of(dtype);
    if (own.code == type.code && own.bits == type.bits && own.lanes == type.lanes) return dtype;
  }
  fail("Tessera has no dtype for DLPack's type code {} with {} bits and {} lanes", type.code,
       type.bits, type.lanes);
}

int own_gpu() { return this_process.local_rank % backend(Device::cuda).device_count(); }

Device device_for(const DLDevice& device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu;
  require(device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged,
          "the data is on DLPack's device type {}, and Tessera has the CPU and CUDA",
          static_cast<int>(device.device_type));
  if (device.device_type == kDLCUDA && !this_process.dry_run) {
    require(device.device_id == own_gpu(), "the data is on GPU {}, and this rank uses GPU {}",
            device.device_id, own_gpu());
  }
  return Device::cuda;
}

// What an exported tensor keeps alive.
struct Export {
  explicit Export(Array local)
      : array(std::move(local)), shape(array.shape()), strides(array.strides()) {
    DLTensor& out = managed.dl_tensor;
    out = {array.data(),
           {kDLCPU, 0},
           shape.rank(),
           type_of(array.dtype()),
           shape.data(),
           strides.data(),
           0};
    if (this_process.dry_run) {
      // Reads give zeros. The system commits no memory for them until they are written.
      strides = row_major_strides(shape);
      zeros.reset(std::calloc(array.numel(), size_of(array.dtype())));
      out.strides = strides.data();
      out.data = zeros.get();
    } else if (array.device() == Device::cuda) {
      out.device = {kDLCUDA, own_gpu()};
    }
    managed.manager_ctx = this;
    managed.deleter = [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); };
  }

  Array array;
  Shape shape;
  Dims strides;
  std::unique_ptr<void, void (*)(void*)> zeros = {nullptr, std::free};
  DLManagedTensor managed = {};
};

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor, CallSite site) {
  return on_behalf_of({"to_dlpack", site}, [&] {
    const TensorImpl& impl = current(tensor);
    require(!impl.spec->layout.has_mesh(),
            "{} is on a mesh: pass this rank's part from `to_local`, or the `full_tensor`",
            *impl.spec);
    check_before_read();
    return &(new Export(impl.local))->managed;
  });
}

Tensor from_dlpack(DLManagedTensor* managed, CallSite site) {
  return on_behalf_of({"from_dlpack", site}, [&] {
    require(managed != nullptr, "the tensor is a null pointer");
    const DLTensor& given = managed->dl_tensor;
    require(
        given.ndim >= 0 && given.ndim <= kMaxRank && (given.shape != nullptr || given.ndim == 0),
        "the tensor needs a shape of at most {} dimensions, and says it has {}", kMaxRank,
        given.ndim);
    const auto release = [managed](void* /*data*/) {
      if (managed->deleter != nullptr) managed->deleter(managed);
    };
    return from_blob(
        given.data != nullptr ? static_cast<std::byte*>(given.data) + given.byte_offset : nullptr,
        Shape(given.shape, given.shape + given.ndim), dtype_for(given.dtype),
        {given.strides != nullptr ? Dims(given.strides, given.strides + given.ndim) : Dims(),
         device_for(given.device), release});
  });
}

}  // namespace tessera
