add_executable(mode_overhead mode_overhead.cpp)
target_link_libraries(mode_overhead PRIVATE tessera::tessera)
tessera_warnings(mode_overhead)
