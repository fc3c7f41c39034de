# What the command line and the benchmark share.
add_library(wick_program STATIC program.c)
target_include_directories(wick_program PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(wick_program PUBLIC wick::wick PkgConfig::JANSSON m)

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/(program|ranks_.*)\\.c$")
add_library(wick_commands OBJECT ${sources})
target_link_libraries(wick_commands PUBLIC wick_program)

function(wick_add_command_line target name source)
  add_executable(${target} ${source})
  target_link_libraries(${target} PRIVATE wick_commands ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                             INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
endfunction()

wick_add_command_line(wick_cli wick ranks_absent.c)
install(TARGETS wick_cli)
if(WICK_HAS_MPI)
  wick_add_command_line(wick_cli_mpi wick-mpi ranks_mpi.c wick::mpi)
  add_dependencies(wick_cli wick_cli_mpi)
  install(TARGETS wick_cli_mpi COMPONENT mpi)
endif()
install(FILES wick.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)

# The bundled models are found from the program's own place, so that an installed tree can move.
file(RELATIVE_PATH installed_models ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/wick/models)
set_source_files_properties(bundled.c PROPERTIES COMPILE_DEFINITIONS INSTALLED_MODELS="${installed_models}")
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/models ${PROJECT_BINARY_DIR}/wick-models SYMBOLIC)
