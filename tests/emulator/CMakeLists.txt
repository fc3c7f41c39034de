# Builds emulator/libwick.so: the library with its kernels compiled for the CPU, over a stand-in for the driver.
enable_language(CXX)
set(here ${CMAKE_CURRENT_SOURCE_DIR})

add_library(emulated_driver SHARED driver.c threads.c)
target_include_directories(emulated_driver SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(emulated_driver PUBLIC -Wno-psabi)
set_target_properties(emulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(wick_emulated SHARED)
foreach(narrow ${WICK_NARROW_TYPES})
  set(kernels emulated_kernels_${narrow})
  wick_add_gpu_variant(${kernels} ${narrow} CXX)
  target_include_directories(${kernels} BEFORE PRIVATE ${here})
  target_compile_features(${kernels} PRIVATE cxx_std_17)
  # A vector access that is not aligned would be a fault on a GPU.
  target_compile_options(${kernels} PRIVATE -O1 -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  target_link_libraries(${kernels} PRIVATE emulated_driver)
  list(TRANSFORM WICK_PARTS REPLACE wick_kernels_${narrow} ${kernels})
endforeach()
target_link_libraries(wick_emulated PRIVATE emulated_driver ${WICK_PARTS})
target_link_options(wick_emulated PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(wick_emulated PROPERTIES OUTPUT_NAME wick SOVERSION ${PROJECT_VERSION_MAJOR})
