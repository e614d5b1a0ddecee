include(CMakeFindDependencyMacro)
find_dependency(fmt)
include("${CMAKE_CURRENT_LIST_DIR}/tesseraTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Extending.cmake")
