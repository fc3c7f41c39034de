# `cpack` in the build folder makes a .deb and a tarball of what `cmake --install` installs, without the component
# mpi, which has to be built against the MPI that it will run under.
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} wick Unspecified /)
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The wick authors")
set(CPACK_PACKAGE_FILE_NAME wick-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION "A C library and a command line that train and run neural networks, on a GPU or on the CPU.")
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
include(CPack)
