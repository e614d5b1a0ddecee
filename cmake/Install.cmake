# A package that may be moved: `find_package(tessera)` gives `tessera::tessera`.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tessera)
install(TARGETS tessera EXPORT tesseraTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tessera TYPE INCLUDE)
install(EXPORT tesseraTargets NAMESPACE tessera:: DESTINATION ${package_folder})
write_basic_package_version_file(tesseraConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/tesseraConfig.cmake cmake/Extending.cmake
              ${PROJECT_BINARY_DIR}/tesseraConfigVersion.cmake DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)
