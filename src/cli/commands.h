#pragma once

#include <tessera/device.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// The commands of `tessera`. Each throws an `Error` for bad input.
namespace tessera::cli {

// Adds the ops of a shared library to the registry, unless it has been loaded before.
void load_plugin(const std::string& path);

// Picks cases or workloads by name.
struct Filter {
  std::string pattern;
  std::function<bool(const std::string&)> matches = [](const std::string&) { return true; };
};

struct VerifyOptions {
  std::string program = "tessera";        // For the command that repeats a failure.
  std::vector<std::string> plugins = {};  // For the same.
  std::vector<std::string> files = {};
  std::string mesh = {};  // Empty for one axis of all ranks.
  std::optional<Device> device = {};
  Filter only = {};
  bool every_candidate = false;
  // Random combinations of layouts for each case. By default it depends on the mesh.
  std::optional<int> samples = {};
  std::uint64_t seed = 0;
  bool compiled = false;
};

struct VerifyResult {
  int passed = 0;
  std::vector<std::string> failures;  // As they were printed.
};

// On every rank of a job.
VerifyResult verify(const VerifyOptions& options);

struct BenchOptions {
  std::string file;
  std::string mesh;  // Empty for each workload's own.
  std::optional<Device> device;
  Filter only;
  double seconds = 0.5;
  int threads = 1;
};

// On every rank of a job.
void bench(const BenchOptions& options);

struct ProbeOptions {
  std::string file = "topology.json";
  std::optional<Device> device;
  bool prints_json = false;
};

// On every rank of a job.
void probe(const ProbeOptions& options);

struct GenerateOptions {
  std::string manifest;
  std::string output;   // A folder for what is generated,
  std::string kernels;  // and one for the user's own files.
  bool is_plugin = false;
};

// Writes the C++ for a manifest of ops, and returns the sources to compile, one on each line.
std::string generate(const GenerateOptions& options);

// The commands below explain. They start no job, and return what is to be printed.
enum class Format { plain, colour, json, markdown };

// All ops, or the one that is named.
std::string describe_ops(const std::string& op, Format format);

struct InspectOptions {
  std::string path;
  bool skips_data = false;
};

struct Inspection {
  std::string text;
  std::string damage = {};  // Empty if none was found.
};

// Lists and checks a checkpoint, safetensors or a .npy file.
Inspection inspect(const InspectOptions& options, Format format);

// A tensor on an imagined mesh, and perhaps where it is to go.
struct TensorOptions {
  std::string tensor;
  std::string mesh;
  Device device = Device::cpu;
  std::string to;       // Placements.
  std::string to_mesh;  // Empty for the same mesh.
  std::string to_ranks;
  std::string svg;  // A file for the picture.
};

std::string show(const TensorOptions& options, Format format);
std::string plan_redistribution(const TensorOptions& options, Format format);

struct PlanOptions {
  std::string op;
  std::vector<std::string> operands;
  std::vector<std::string> args;  // NAME=VALUE.
  std::string mesh;
  Device device = Device::cpu;
  bool backward = false;
  bool all_candidates = false;
};

// Turns this process into a dry run.
std::string plan_op(const PlanOptions& options, Format format);

struct AdviseOptions {
  std::string config;
  int ranks = 1;
  Device device = Device::cpu;
  std::string memory;  // Of each rank, with its unit. Empty for no limit.
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> length;
  bool bf16 = false;
  bool all_splits = false;
};

// Turns this process into a dry run.
std::string advise(const AdviseOptions& options, Format format);

struct DryRunOptions {
  std::vector<std::string> command;
  int ranks = 1;
  int rank = 0;
  Device device = Device::cpu;
  bool all_lines = false;
};

// Runs the command on shapes alone. What it prints goes to standard error.
std::string dry_run(const DryRunOptions& options, Format format);

}  // namespace tessera::cli
