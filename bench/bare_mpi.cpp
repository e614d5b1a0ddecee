// Times redistributions of a square f32 matrix beside the bare MPI calls that do the same, with the
// packing that those need:  scripts/launch 2 build/bin/bench_bare_mpi [SIDE]...
#include <malloc.h>
#include <mpi.h>
#include <tessera/distribution.h>
#include <tessera/factories.h>
#include <tessera/run.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace ts = tessera;

namespace {

constexpr double kWarmUpSeconds = 0.05;
constexpr double kSampleSeconds = 0.002;
constexpr double kTotalSeconds = 0.25;

// A sample starts at a barrier and lasts as long as its slowest rank.
double sample(const std::function<void()>& work, int iterations) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int i = 0; i < iterations; ++i) work();
  double seconds = MPI_Wtime() - start;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

double median_microseconds(const std::function<void()>& work) {
  double once = 0;
  for (double spent = 0; spent < kWarmUpSeconds; spent += once) once = sample(work, 1);
  const int iterations = std::max(1, static_cast<int>(kSampleSeconds / once));
  std::vector<double> samples;
  for (double spent = 0; spent < kTotalSeconds || samples.size() < 5; spent += samples.back()) {
    samples.push_back(sample(work, iterations));
  }
  std::sort(samples.begin(), samples.end());
  return 1e6 * samples[samples.size() / 2] / iterations;
}

void copy_strip(float* to, int to_stride, const float* from, int from_stride, int rows, int width) {
  for (std::int64_t row = 0; row < rows; ++row) {
    std::memcpy(to + row * to_stride, from + row * from_stride, width * sizeof(float));
  }
}

void compare(int side) {
  const int ranks = ts::world_size();
  ts::require(side > 0 && side <= 16384 && side % ranks == 0,
              "a side must be a multiple of the {} ranks, up to 16384, got {}", ranks, side);
  const int width = side / ranks;
  const int shard = side * width;
  const int block = width * width;
  const auto whole = static_cast<std::size_t>(side) * side;
  std::vector<float> in(whole, 1), packed(whole), out(whole);

  const ts::Mesh mesh({{"x", ranks}}, ts::Device::cpu);
  const auto row = [&](ts::Placement from, ts::Placement to, const std::function<void()>& bare) {
    const ts::Tensor source =
        ts::redistribute(ts::randn({side, side}, {mesh, {ts::Shard(0)}}), {mesh, {from}});
    const ts::Layout layout(mesh, {to});
    const double ours = median_microseconds([&] { ts::redistribute(source, layout); });
    const double theirs = median_microseconds(bare);
    if (ts::rank() != 0) return;
    std::printf("%2s to %-2s %9zu %11.2f %11.2f %7.2f\n", to_string(from).c_str(),
                to_string(to).c_str(), whole / 256, ours, theirs, theirs / ours);
  };
  row(ts::Shard(0), ts::Replicate(), [&] {
    MPI_Allgather(in.data(), shard, MPI_FLOAT, out.data(), shard, MPI_FLOAT, MPI_COMM_WORLD);
  });
  row(ts::Shard(1), ts::Replicate(), [&] {
    MPI_Allgather(in.data(), shard, MPI_FLOAT, packed.data(), shard, MPI_FLOAT, MPI_COMM_WORLD);
    for (int i = 0; i < ranks; ++i) {
      copy_strip(&out[i * width], side, &packed[i * shard], width, side, width);
    }
  });
  row(ts::Shard(0), ts::Shard(1), [&] {
    for (int i = 0; i < ranks; ++i) {
      copy_strip(&packed[i * block], width, &in[i * width], side, width, width);
    }
    MPI_Alltoall(packed.data(), block, MPI_FLOAT, out.data(), block, MPI_FLOAT, MPI_COMM_WORLD);
  });
  row(ts::Partial(), ts::Replicate(), [&] {
    MPI_Allreduce(in.data(), out.data(), side * side, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  });
  row(ts::Partial(), ts::Shard(0), [&] {
    MPI_Reduce_scatter_block(in.data(), out.data(), shard, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  });
}

}  // namespace

int main(int argc, char** argv) {
  // Otherwise most of the time of MPI's large reductions is page faults in its own buffers.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  return ts::run(argc, argv, [&] {
    std::vector<int> sides;
    for (int i = 1; i < argc; ++i) sides.push_back(std::atoi(argv[i]));
    if (sides.empty()) sides = {32, 512, 4096};
    ts::print_once("               KiB  Tessera us      MPI us   ratio\n");
    for (const int side : sides) compare(side);
  });
}
