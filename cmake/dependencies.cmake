find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson>=2.11)
pkg_search_module(HDF5 REQUIRED IMPORTED_TARGET hdf5-serial>=1.10 hdf5>=1.10)

# LIBXSMM has x86 code only. Without it, CPU products take a plain loop.
find_library(XSMM_GENERATOR NAMES libxsmmgen.a xsmmgen)
find_path(XSMM_INCLUDE_DIR libxsmm_generator.h)
if(NOT XSMM_GENERATOR OR NOT XSMM_INCLUDE_DIR)
  message(STATUS "wick: LIBXSMM was not found, so products on the CPU will be slower")
endif()
