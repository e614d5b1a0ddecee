find_package(CLI11 REQUIRED)

# The commands are a library of their own, so that tests can call them.
tessera_sources(sources ${CMAKE_CURRENT_SOURCE_DIR})
list(FILTER sources EXCLUDE REGEX /main\\.cpp$)
add_library(tessera_commands STATIC ${sources})
target_include_directories(tessera_commands PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tessera_commands PUBLIC tessera PRIVATE ${CMAKE_DL_LIBS})
tessera_warnings(tessera_commands)

add_executable(tessera_cli main.cpp)
target_link_libraries(tessera_cli PRIVATE tessera_commands CLI11::CLI11)
target_compile_definitions(tessera_cli PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")
set_target_properties(tessera_cli PROPERTIES OUTPUT_NAME tessera EXPORT_NAME cli)
tessera_warnings(tessera_cli)
install(TARGETS tessera_cli EXPORT tesseraTargets)

# The time goes to the library's code, so more optimisation here would only lengthen the build.
target_compile_options(tessera_commands PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(tessera_cli PRIVATE -O0)
