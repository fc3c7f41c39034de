# Warnings and sanitizers, for everything that this project compiles.
set(warnings -Wall -Wextra -Wconversion -Wno-sign-conversion -Wformat=2 -Wstrict-prototypes
             -Wmissing-prototypes -Wno-missing-field-initializers)
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  list(APPEND warnings -Wno-format-truncation) # messages are meant to be cut to fit
endif()
if(WICK_WERROR)
  list(APPEND warnings -Werror)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${warnings}>")
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
# A project that pulls wick in may have no build type, which would leave the CPU's kernels unoptimized.
add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:C>,$<CONFIG:>>:-O3>")

if(WICK_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-fsanitize=${WICK_SANITIZE};-fno-sanitize-recover=all;-g>")
  add_link_options(-fsanitize=${WICK_SANITIZE})
endif()
