# A script that writes OUTPUT, the C++ definition of `cuda::device_files()`, from FILES.
set(entries "")
foreach(path IN LISTS FILES)
  file(READ ${path} text)
  string(APPEND entries "{\"${path}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"src/cuda/compiler.h\"
std::span<const tessera::cuda::SourceFile> tessera::cuda::device_files() {
  static constexpr SourceFile kFiles[] = {${entries}};
  return kFiles;
}
")
