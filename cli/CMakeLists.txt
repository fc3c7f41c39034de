# What the command line and the benchmark share.
add_library(wick_program STATIC program.c)
target_include_directories(wick_program PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(wick_program PUBLIC wick::wick PkgConfig::JANSSON m)

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/program\\.c$")
add_executable(wick_cli ${sources})
target_link_libraries(wick_cli PRIVATE wick_program)
set_target_properties(wick_cli PROPERTIES OUTPUT_NAME wick RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                          INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
install(TARGETS wick_cli)
install(FILES wick.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)

# The bundled models are found from the program's own place, so that an installed tree can move.
file(RELATIVE_PATH installed_models ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/wick/models)
set_source_files_properties(bundled.c PROPERTIES COMPILE_DEFINITIONS INSTALLED_MODELS="${installed_models}")
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/models ${PROJECT_BINARY_DIR}/wick-models SYMBOLIC)
