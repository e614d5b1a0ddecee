// Times checkpoints and safetensors beside plain writes and reads of as many bytes.
//
//   mpirun -n 2 bench_checkpoints FOLDER [MEBIBYTES]
#include <fcntl.h>
#include <tessera/io/checkpoint.h>
#include <tessera/io/safetensors.h>
#include <tessera/tessera.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>

namespace ts = tessera;

namespace {

constexpr int kRounds = 5;
constexpr std::int64_t kSide = 2048, kTensorBytes = kSide * kSide * 4;

double seconds_of(const std::function<void()>& work) {
  ts::barrier();
  const auto start = std::chrono::steady_clock::now();
  work();
  ts::barrier();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Each rank a file of its own, in calls of a mebibyte.
void copy_plainly(const std::string& path, std::vector<char>& bytes, bool writes) {
  const int file = open(path.c_str(), writes ? O_WRONLY | O_CREAT : O_RDONLY, 0600);
  for (std::size_t done = 0; done < bytes.size();) {
    const std::size_t count = std::min<std::size_t>(bytes.size() - done, 1 << 20);
    const ssize_t more =
        writes ? write(file, &bytes[done], count) : read(file, &bytes[done], count);
    ts::require(more > 0, "cannot use '{}'", path);
    done += more;
  }
  if (writes) fsync(file);
  close(file);
}

void measure(const std::string& parent, std::int64_t count) {
  const ts::Mesh mesh({{"x", ts::world_size()}});
  ts::NamedTensors rows, columns;
  for (std::int64_t i = 0; i < count; ++i) {
    rows.emplace_back(std::to_string(i), ts::rand({kSide, kSide}, {mesh, {ts::Shard(0)}}));
    columns.emplace_back(std::to_string(i), ts::zeros({kSide, kSide}, {mesh, {ts::Shard(1)}}));
  }
  const ts::State state = ts::State().add("", rows), other = ts::State().add("", columns);
  std::vector<char> bytes(count * kTensorBytes / ts::world_size(), 1);

  const std::string folder = parent + "/bench_checkpoints";
  ts::require(!std::filesystem::exists(folder), "'{}' is in the way", folder);
  std::vector<std::pair<const char*, std::vector<double>>> lines;
  for (int round = 0; round < kRounds; ++round) {
    std::size_t line = 0;
    const auto time = [&](const char* name, const std::function<void()>& work) {
      if (round == 0) lines.push_back({name, {}});
      lines[line++].second.push_back(seconds_of(work));
    };
    ts::barrier();
    {
      ts::Checkpoints checkpoints(folder);
      const std::string plain = fmt::format("{}/{}", folder, ts::rank()), file = folder + "/file";
      time("plain write and fsync", [&] { copy_plainly(plain, bytes, true); });
      time("checkpoint: save", [&] { checkpoints.save(0, state); });
      time("checkpoint: then wait", [&] { checkpoints.wait(); });
      time("safetensors: write", [&] { ts::save_safetensors(file, rows); });
      time("plain read", [&] { copy_plainly(plain, bytes, false); });
      time("checkpoint: load", [&] { checkpoints.resume(state); });
      time("checkpoint: load by columns", [&] { checkpoints.resume(other); });
      time("safetensors: read", [&] { ts::Safetensors(file).read_named(rows); });
      time("safetensors: read by columns", [&] { ts::Safetensors(file).read_named(columns); });
    }
    if (ts::rank() == 0) std::filesystem::remove_all(folder);
  }
  for (auto& [name, seconds] : lines) {
    std::sort(seconds.begin(), seconds.end());
    ts::println("{:30} {:8.1f} ms {:6.2f} GB/s", name, seconds[kRounds / 2] * 1e3,
                count * kTensorBytes / seconds[kRounds / 2] / 1e9);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return ts::run(argc, argv, [&] {
    const std::int64_t bytes = argc > 2 ? std::atoll(argv[2]) << 20 : 512 << 20;
    ts::require(argc > 1 && bytes >= kTensorBytes,
                "usage: bench_checkpoints FOLDER [MEBIBYTES, at least 16]");
    measure(argv[1], bytes / kTensorBytes);
  });
}
