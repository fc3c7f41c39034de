pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka)
string(LENGTH "${WICK_SANITIZE}" sanitized) # its commas would split a generator expression
if(NOT CMOCKA_FOUND)
  message(STATUS "wick: cmocka was not found, so there are no tests; scripts/test installs it")
  return()
endif()

add_library(test_support STATIC support.c)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(test_support PUBLIC PkgConfig::CMOCKA PkgConfig::JANSSON Threads::Threads ${CMAKE_DL_LIBS} m)
target_compile_definitions(test_support PUBLIC $<$<BOOL:${sanitized}>:WICK_SANITIZED>)

# The label is where it runs: cpu, gpu, or emulated. A test that finds no GPU is reported as skipped.
function(wick_add_test name label)
  add_test(NAME ${name}.${label} COMMAND ${ARGN} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name}.${label} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 1800)
endfunction()

if(WICK_EMULATOR AND WICK_HAS_CUDA)
  add_subdirectory(emulator)
endif()

file(GLOB suites RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS test_*.c)
list(TRANSFORM suites REPLACE "test_(.*)\\.c" "\\1")
list(REMOVE_ITEM suites plan)
foreach(name ${suites})
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support wick)
  wick_add_test(${name} cpu test_${name} cpu)
  wick_add_test(${name} gpu test_${name} cuda)
  if(TARGET wick_emulated AND NOT name STREQUAL layers)
    wick_add_test(${name} emulated test_${name} cuda)
    set_tests_properties(${name}.emulated PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:wick_emulated>)
  endif()
endforeach()

# The emulator is slow on the layers' rows, so four tests share them.
if(TARGET wick_emulated)
  foreach(share RANGE 1 4)
    wick_add_test(layers_${share} emulated test_layers cuda)
    set_tests_properties(layers_${share}.emulated PROPERTIES
      ENVIRONMENT "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:wick_emulated>;WICK_TEST_SHARE=${share}/4")
  endforeach()
endif()

# The CPU's other sets of vector instructions, each on a third of the rows.
foreach(vectors_and_share "avx2;1" "plain;2")
  list(POP_FRONT vectors_and_share vectors share)
  wick_add_test(layers_${vectors} cpu test_layers cpu)
  set_tests_properties(layers_${vectors}.cpu PROPERTIES ENVIRONMENT "WICK_CPU_VECTORS=${vectors};WICK_TEST_SHARE=${share}/3")
endforeach()

target_link_libraries(test_fuzz PRIVATE PkgConfig::HDF5 ZLIB::ZLIB)

if(WICK_HAS_CUDA)
  add_executable(test_cuda_host test_cuda_host.cu)
  target_link_libraries(test_cuda_host PRIVATE test_support wick)
  wick_add_test(cuda_host gpu test_cuda_host cuda)
endif()

# Other processes on the GPU would spoil their times and their figures of free memory.
set_tests_properties(profile.gpu PROPERTIES RUN_SERIAL ON)
if(WICK_HAS_CUDA)
  set_tests_properties(cuda_host.gpu PROPERTIES RUN_SERIAL ON)
endif()

if(WICK_HAS_MPI)
  add_subdirectory(mpi)
endif()

add_executable(test_plan test_plan.c)
target_link_libraries(test_plan PRIVATE test_support ${WICK_PARTS})
set_target_properties(test_plan PROPERTIES LINKER_LANGUAGE C)
wick_add_test(plan cpu test_plan)

# The harness once more, on float64 kernels whose tanh has a slope that is 1% off. It has to notice.
set(formulas kernels/formulas/elementwise.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${formulas})
file(READ ${PROJECT_SOURCE_DIR}/src/${formulas} text)
string(REPLACE "FN_TANH_SLOPE: return " "FN_TANH_SLOPE: return R(1.01) * " text "${text}")
file(CONFIGURE OUTPUT planted/${formulas} CONTENT "${text}" @ONLY)
wick_add_cpu_variant(planted_kernels f64 double)
target_include_directories(planted_kernels BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/planted)
list(TRANSFORM WICK_PARTS REPLACE wick_cpu_f64 planted_kernels OUTPUT_VARIABLE planted_parts)
add_executable(test_planted test_layers.c)
target_link_libraries(test_planted PRIVATE test_support ${planted_parts})
set_target_properties(test_planted PROPERTIES LINKER_LANGUAGE C)
wick_add_test(planted_derivative cpu test_planted cpu tanh)
set_tests_properties(planted_derivative.cpu PROPERTIES
                     PASS_REGULAR_EXPRESSION "the gradient of 'dense_1.bias' is 0.0(099|1) from finite differences")

# scripts/test names a Python that has PyTorch, h5py and pytest.
find_program(WICK_PYTHON python3)
execute_process(COMMAND ${WICK_PYTHON} -c "import h5py, pytest, torch" RESULT_VARIABLE lacks_oracles ERROR_QUIET)
file(GLOB suites RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/python CONFIGURE_DEPENDS python/test_*.py)
list(TRANSFORM suites REPLACE "test_(.*)\\.py" "\\1")
foreach(name ${suites})
  foreach(label cpu gpu)
    string(REPLACE gpu cuda device ${label})
    wick_add_test(${name} ${label} ${WICK_PYTHON} -m pytest -q -p no:cacheprovider python/test_${name}.py)
    set_tests_properties(${name}.${label} PROPERTIES ENVIRONMENT "WICK_BUILD=${PROJECT_BINARY_DIR};WICK_DEVICE=${device}")
    if(lacks_oracles OR WICK_SANITIZE)
      set_tests_properties(${name}.${label} PROPERTIES DISABLED ON)
    endif()
  endforeach()
endforeach()
