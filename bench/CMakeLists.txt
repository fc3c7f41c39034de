add_executable(wick-bench main.c workload.c)
target_link_libraries(wick-bench PRIVATE wick_program ${CMAKE_DL_LIBS})
target_compile_definitions(wick-bench PRIVATE DEFAULT_WORKLOADS="${CMAKE_CURRENT_SOURCE_DIR}/workloads.json")
set_target_properties(wick-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
