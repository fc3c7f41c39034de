# libwick.a holds one object in which only wick_ symbols are global, so that nothing in it can clash with a program's
# own names, its LIBXSMM or its CUDA runtime.
list(TRANSFORM WICK_PARTS REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
set(archives "")
if(XSMM_GENERATOR AND XSMM_INCLUDE_DIR)
  list(APPEND archives ${XSMM_GENERATOR})
endif()
if(WICK_HAS_CUDA)
  list(APPEND archives $<TARGET_FILE:CUDA::cudart_static>)
endif()
add_custom_command(OUTPUT wick.o
  COMMAND ${CMAKE_C_COMPILER} -r -nostdlib -Wl,--force-group-allocation -o joined.o ${objects} ${archives}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=wick_* joined.o wick.o
  DEPENDS ${WICK_PARTS} ${objects} BYPRODUCTS joined.o COMMAND_EXPAND_LISTS VERBATIM)

# As flags, which mean the same in the CMake package and in the pkg-config file.
set(WICK_STATIC_NEEDS ${HDF5_LDFLAGS} ${JANSSON_LDFLAGS} -lz -lpthread -ldl -lrt -lm)

add_library(wick_static STATIC ${PROJECT_BINARY_DIR}/wick.o)
add_library(wick::static ALIAS wick_static)
target_include_directories(wick_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(wick_static INTERFACE ${WICK_STATIC_NEEDS})
set_target_properties(wick_static PROPERTIES OUTPUT_NAME wick EXPORT_NAME static LINKER_LANGUAGE C)
