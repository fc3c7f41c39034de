# What the library's own code compiles and links with. The tests of its insides use it too.
add_library(wick_internals INTERFACE)
target_include_directories(wick_internals INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(wick_internals INTERFACE WICK_VERSION="${PROJECT_VERSION}"
                           $<$<BOOL:${WICK_TIMELINE}>:WICK_TIMELINE>)
target_link_libraries(wick_internals INTERFACE PkgConfig::JANSSON PkgConfig::HDF5 ZLIB::ZLIB Threads::Threads m)
if(XSMM_GENERATOR AND XSMM_INCLUDE_DIR)
  target_compile_definitions(wick_internals INTERFACE WICK_HAS_LIBXSMM)
  target_include_directories(wick_internals SYSTEM INTERFACE ${XSMM_INCLUDE_DIR})
  target_link_libraries(wick_internals INTERFACE ${XSMM_GENERATOR})
endif()

function(wick_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC wick_internals)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden
                                           CUDA_VISIBILITY_PRESET hidden)
endfunction()

# The CPU's kernels, for one precision and instruction set.
function(wick_add_cpu_variant name variant real)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/cpu/*.c)
  list(FILTER sources EXCLUDE REGEX "/gemm\\.c$")
  wick_add_objects(${name} ${sources})
  target_compile_definitions(${name} PRIVATE WICK_VARIANT=${variant} WICK_REAL=${real})
  target_compile_options(${name} PRIVATE -fno-math-errno -fno-trapping-math -fopenmp-simd -Wno-conversion ${ARGN}
                         $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>) # a few formulas call the C library
endfunction()

# The GPU's kernels, for one type of products' operands.
function(wick_add_gpu_variant name narrow language)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cu)
  if(NOT narrow STREQUAL bf16)
    list(FILTER sources EXCLUDE REGEX "/(narrow_mlp|quantize)\\.cu$")
  endif()
  set_source_files_properties(${sources} PROPERTIES LANGUAGE ${language})
  wick_add_objects(${name} ${sources})
  target_compile_definitions(${name} PRIVATE WICK_NARROW=${narrow} WICK_NARROW_IS_${narrow})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS core/*.c graph/*.c layers/*.c optim/*.c plan/*.c device/*.c model/*.c io/*.c
     tensor/*.c custom/*.c)
wick_add_objects(wick_host ${sources} kernels/cpu/gemm.c)
wick_add_cpu_variant(wick_cpu_f64 f64 double)
wick_add_cpu_variant(wick_cpu_f32 f32 float)
set(parts wick_host wick_cpu_f64 wick_cpu_f32)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  wick_add_cpu_variant(wick_cpu_f32_avx2 f32_avx2 float -mavx2 -mfma)
  wick_add_cpu_variant(wick_cpu_f32_avx512 f32_avx512 float -mavx512vl -mavx512bw -mavx512dq -mfma
                       -mprefer-vector-width=512)
  list(APPEND parts wick_cpu_f32_avx2 wick_cpu_f32_avx512)
endif()

if(WICK_HAS_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS device/cuda/*.c kernels/cuda/*.c)
  wick_add_objects(wick_cuda ${sources})
  target_include_directories(wick_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(wick_cuda PRIVATE WICK_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
  list(GET CUDAToolkit_INCLUDE_DIRS 0 headers)
  set_source_files_properties(device/cuda/compiler.c PROPERTIES COMPILE_DEFINITIONS
                              "WICK_CUDA_INCLUDE_DIR=\"${headers}\";WICK_CUDA_MAJOR=\"${CUDAToolkit_VERSION_MAJOR}\"")
  foreach(narrow ${WICK_NARROW_TYPES})
    wick_add_gpu_variant(wick_kernels_${narrow} ${narrow} CUDA)
    target_link_libraries(wick_kernels_${narrow} PUBLIC CUDA::cudart_static)
    # Division and roots within two units in the last place, and denormals as zero, as on the CPU.
    target_compile_options(wick_kernels_${narrow} PRIVATE
      -ftz=true -prec-div=false -prec-sqrt=false -Xcompiler=-fno-exceptions,-fno-threadsafe-statics,-Wno-psabi)
    list(APPEND parts wick_kernels_${narrow})
  endforeach()
  target_compile_definitions(wick_internals INTERFACE WICK_HAS_CUDA)
  target_link_libraries(wick_internals INTERFACE ${CMAKE_DL_LIBS})
  list(APPEND parts wick_cuda)
endif()
set(WICK_PARTS ${parts} PARENT_SCOPE)

add_library(wick SHARED)
add_library(wick::wick ALIAS wick)
target_link_libraries(wick PRIVATE ${parts})
target_include_directories(wick INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(wick PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--as-needed)
set_target_properties(wick PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINKER_LANGUAGE C
                                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
