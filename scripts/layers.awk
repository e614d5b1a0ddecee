# Reports includes that cross the layers the wrong way. Run it on C++ files, named from the root.
BEGIN {
  # From the bottom up. A folder may include its own layer and those before it.
  count = split("src/layout strategies src/array,src/expr src/cpu,src/cuda collectives " \
                "src/dispatch src/ops,src/autograd src/modes,src/compile src/nn,src/io " \
                "src/models,src/verify src/cli tests",
                layers, " ")
  for (i = 1; i <= count; ++i) {
    split(layers[i], folders, ",")
    for (j in folders) layer[folders[j]] = i
  }
  backend = "^(mpi|nccl|cuda[a-z_]*|cublas[A-Za-z_]*|cudnn|nvrtc)\\.h$"
}

function folder_of(path,    parts) {
  split(path, parts, "/")
  return parts[1] == "src" ? "src/" parts[2] : parts[1]
}

function refuse(reason) {
  printf "%s:%d: includes %s, but %s\n", FILENAME, FNR, header, reason
  failed = 1
}

/^# *include *["<]/ {
  split($0, pieces, /["<>]/)
  header = pieces[2]
  from = folder_of(FILENAME)
  to = folder_of(header)
  if (from == "include" || from == "examples" || from == "bench") {
    if (to in layer) refuse("it may use only public headers")
    if (from == "include" && FILENAME !~ /\/(mpi|cuda)\.h$/ && (header ~ backend || to == "spdlog"))
      refuse("public headers show nothing of MPI, CUDA or spdlog")
  } else if (!(from in layer)) {
    refuse(from " is in no layer: add it to scripts/layers.awk")
  } else if (to in layer && layer[to] > layer[from]) {
    refuse(to " is built on " from)
  } else if (layer[from] <= layer["strategies"] && header ~ backend) {
    refuse("planning needs neither MPI nor CUDA")
  }
}

END { exit failed }
