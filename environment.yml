# All that Tessera and its tests need, from conda-forge. The preset `conda` builds in it.
name: tessera
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Ubuntu 24.04's version. The libraries need a newer libstdc++ than it links with, which they get
  # at run time, so the preset passes --allow-shlib-undefined.
  - gcc=13
  - gxx=13
  - cmake
  - ninja
  - pkg-config
  - openmpi=5
  - onednn
  - libhwy
  - sleef
  - openblas
  - fmt
  - spdlog>=1.12 # Older builds carry a copy of fmt that clashes with the one above.
  - cli11
  - nlohmann_json
  - pcre2
  - xxhash
  - dlpack
  - xxhash
  - catch2=3
