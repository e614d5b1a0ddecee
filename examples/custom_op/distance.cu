// A custom op: the squared distance of each row of `points` from `center`.
#include <tessera/extend.h>
#ifdef __CUDACC__
#include <tessera/cuda.h>
#endif

namespace ts = tessera;

namespace {

void shapes(const ts::Arguments& /*args*/, ts::Rule& rule) {
  const ts::TensorSpec &points = rule.input("points"), &center = rule.input("center");
  ts::require(points.rank() == 2 && center.shape == ts::Shape{points.shape[1]} &&
                  points.dtype == ts::f32 && center.dtype == ts::f32,
              "expected f32[m,k] and f32[k], got {} and {}", points, center);
  rule.output({points.shape[0]}, ts::f32);
}

// Rows split freely. Splitting the columns leaves each rank one term of a sum.
void sharding(const ts::Arguments& /*args*/, ts::Rule& rule) {
  rule.factors("mk,k->m");
  rule['k'].reduces(ts::Partial());
}

// Kernels see this rank's parts, which may be empty and have any strides.
void on_cpu(const ts::Arguments& /*args*/, ts::LocalCall& call) {
  const auto points = contiguous(call.input("points")), center = contiguous(call.input("center"));
  for (std::int64_t row = 0, k = center.numel(); row < points.size(0); ++row) {
    float sum = 0;
    for (std::int64_t i = 0; i < k; ++i) {
      const float gap = points.data<float>()[row * k + i] - center.data<float>()[i];
      sum += gap * gap;
    }
    call.output().data<float>()[row] = sum;
  }
}

#ifdef __CUDACC__
// A warp for each row.
__global__ void distances(float* out, const float* points, const float* center, std::int64_t k) {
  float sum = 0;
  for (std::int64_t i = threadIdx.x; i < k; i += 32) {
    const float gap = points[blockIdx.x * k + i] - center[i];
    sum += gap * gap;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(~0U, sum, lanes);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

void on_gpu(const ts::Arguments& /*args*/, ts::LocalCall& call) {
  const auto points = contiguous(call.input("points")), center = contiguous(call.input("center"));
  if (points.size(0) == 0) return;
  distances<<<points.size(0), 32, 0, ts::cuda_stream()>>>(
      call.output().data<float>(), points.data<float>(), center.data<float>(), center.numel());
  ts::check_cuda();
}
#else
const ts::KernelFunction on_gpu;
#endif

// Ordinary ops on global tensors: it knows nothing of sharding.
void gradient(const ts::Arguments& /*args*/, ts::Backward& node) {
  const ts::Tensor gaps = node.saved("points") - node.saved("center");
  const ts::Tensor slopes = gaps * ts::unsqueeze(node.grad() * 2, 1);
  node.set("points", slopes);
  node.set("center", -ts::sum(slopes, 0));
}

}  // namespace

TESSERA_PLUGIN {
  ts::define_op({.schema = "acme::distance(Tensor points, Tensor center) -> Tensor",
                 .shapes = shapes,
                 .sharding = sharding,
                 .cpu = on_cpu,
                 .cuda = on_gpu,
                 .gradient = gradient,
                 .saves = {"points", "center"}});
}
