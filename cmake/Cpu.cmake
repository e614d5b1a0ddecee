find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

tessera_part(tessera_cpu src/cpu)
target_link_libraries(tessera_cpu PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
