// Tessera inside a program that owns MPI and its own memory: a simulation of heat in a rod, whose
// snapshots' principal components are found by a tall SVD and written as .npy files.
//
//   mpirun -n 4 snapshots_pca FOLDER
#include <mpi.h>
#include <tessera/buffers.h>
#include <tessera/io/npy.h>
#include <tessera/mpi.h>
#include <tessera/tessera.h>

#include <cmath>
#include <cstdio>
#include <numbers>
#include <vector>

namespace ts = tessera;

namespace {

constexpr int kCells = 1000;
constexpr int kSnapshots = 40;
constexpr int kStepsPerSnapshot = 100;
constexpr int kComponents = 3;

// This rank's stretch of the rod, whose ends are kept at zero. It knows nothing of Tessera.
class Rod {
 public:
  explicit Rod(MPI_Comm ranks) : ranks_(ranks) {
    int rank = 0, size = 1;
    MPI_Comm_rank(ranks, &rank);
    MPI_Comm_size(ranks, &size);
    left_ = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    right_ = rank + 1 < size ? rank + 1 : MPI_PROC_NULL;
    // Ranks get unequal stretches, as a load balancer might give them.
    const auto start_of = [&](int owner) {
      return owner + (kCells - size) * owner / size * owner / size;
    };
    heat_.resize(start_of(rank + 1) - start_of(rank) + 2);
    for (int i = 1; i <= cells(); ++i) {
      const double x = std::numbers::pi * (start_of(rank) + i) / (kCells + 1);
      heat_[i] = std::sin(4 * x) + std::sin(9 * x) + std::sin(20 * x);
    }
  }

  int cells() const { return static_cast<int>(heat_.size()) - 2; }
  // With a ghost cell at each end.
  const std::vector<double>& heat() const { return heat_; }

  void step() {
    MPI_Sendrecv(&heat_[1], 1, MPI_DOUBLE, left_, 0, &heat_.back(), 1, MPI_DOUBLE, right_, 0,
                 ranks_, MPI_STATUS_IGNORE);
    MPI_Sendrecv(&heat_[cells()], 1, MPI_DOUBLE, right_, 0, heat_.data(), 1, MPI_DOUBLE, left_, 0,
                 ranks_, MPI_STATUS_IGNORE);
    const std::vector<double> old = heat_;
    for (int i = 1; i <= cells(); ++i) heat_[i] += 0.4 * (old[i - 1] - 2 * old[i] + old[i + 1]);
  }

 private:
  MPI_Comm ranks_;
  int left_, right_;
  std::vector<double> heat_;
};

// `history` holds one snapshot after another, ghost cells and all.
void find_components(MPI_Comm ranks, std::vector<double>& history, int cells,
                     const std::string& folder) {
  const ts::MpiGuest guest(ranks);
  const ts::Mesh mesh({{"rod", ts::world_size()}}, ts::Device::cpu);

  // A row for each cell and a column for each snapshot. Nothing is copied.
  const ts::Tensor part =
      ts::from_blob(&history[1], {cells, kSnapshots}, {.strides = {1, cells + 2}});
  const ts::Tensor snapshots = ts::from_local(part, {mesh, {ts::Shard(0)}});

  const ts::Tensor centred = snapshots - ts::mean(snapshots, 1, {.keepdim = true});
  const auto [U, S, Vh] = ts::svd(centred, {.full_matrices = false});
  const ts::Tensor variances = S * S / (kSnapshots - 1);

  ts::save_npy(folder + "/snapshots.npy", snapshots);
  ts::save_npy(folder + "/components.npy", ts::narrow(U, 1, 0, kComponents));
  ts::save_npy(folder + "/variances.npy", variances);
  const ts::Tensor share = ts::sum(ts::narrow(variances, 0, 0, kComponents)) / ts::sum(variances);
  ts::println("{} components explain {:.4f}% of the variance of {} snapshots of {} cells",
              kComponents, 100 * share.item<double>(), snapshots.size(1), snapshots.size(0));
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm ranks = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &ranks);

  Rod rod(ranks);
  std::vector<double> history;
  for (int snapshot = 0; snapshot < kSnapshots; ++snapshot) {
    history.insert(history.end(), rod.heat().begin(), rod.heat().end());
    for (int step = 0; step < kStepsPerSnapshot; ++step) rod.step();
  }

  try {
    find_components(ranks, history, rod.cells(), argc > 1 ? argv[1] : ".");
  } catch (const ts::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(ranks, 1);
  }
  MPI_Comm_free(&ranks);
  MPI_Finalize();
}
