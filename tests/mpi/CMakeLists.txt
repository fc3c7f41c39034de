foreach(program test_team test_team_allocations)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE test_support wick::mpi)
endforeach()

# Open MPI keeps memory until exit, and would have the ranks spin while they wait for a processor.
set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
                PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_mpi_yield_when_idle=1 ASAN_OPTIONS=detect_leaks=0)

function(wick_add_team_test name ranks label device)
  wick_add_test(${name}_of_${ranks} ${label} ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:test_${name}> ${device})
  set_tests_properties(${name}_of_${ranks}.${label} PROPERTIES ENVIRONMENT "${environment};${ARGN}" TIMEOUT 600
                       PROCESSORS ${ranks})
endfunction()

foreach(ranks 2 3 4)
  wick_add_team_test(team ${ranks} cpu cpu)
endforeach()
wick_add_team_test(team_allocations 2 cpu cpu)
# One rank takes NCCL, and two that share a GPU go through the host.
wick_add_team_test(team 1 gpu cuda)
wick_add_team_test(team 2 gpu cuda)
if(TARGET wick_emulated)
  wick_add_team_test(team 2 emulated cuda LD_LIBRARY_PATH=$<TARGET_FILE_DIR:wick_emulated>)
endif()

if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_executable(test_nccl_order test_nccl_order.c)
  target_include_directories(test_nccl_order SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(test_nccl_order PRIVATE test_support wick ${NCCL_LIBRARY})
  wick_add_test(nccl_order gpu test_nccl_order cuda)
endif()
