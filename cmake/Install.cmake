# One layout serves a C++ prefix and the Python package: lib/, include/ and lib/cmake/opkiln/.
include(CMakePackageConfigHelpers)

# The Python package reads this before it loads the library, and benchmarks record it.
list(JOIN OPKILN_ARCHITECTURES " " architectures)
file(CONFIGURE OUTPUT opkiln-build.json CONTENT [[
{
  "version": "@PROJECT_VERSION@",
  "torch": "@OPKILN_TORCH_VERSION@",
  "architectures": "@architectures@"
}
]] @ONLY)
configure_file(cmake/opkilnConfig.cmake.in opkilnConfig.cmake @ONLY)
write_basic_package_version_file(opkilnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

# In a Python environment, torch is installed beside the package.
set_target_properties(opkiln PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")

install(TARGETS opkiln LIBRARY DESTINATION lib)
install(FILES ${PROJECT_BINARY_DIR}/opkiln-build.json DESTINATION lib)
install(DIRECTORY registration/include/ runtime/include/ DESTINATION include)
install(FILES
  ${PROJECT_BINARY_DIR}/opkilnConfig.cmake
  ${PROJECT_BINARY_DIR}/opkilnConfigVersion.cmake
  cmake/ImportTorch.cmake
  DESTINATION lib/cmake/opkiln)
