# Included after project(). Sizes are checked before any kernel runs, so the portable set alone saves minutes of build.
set(CMAKE_SYSTEM_PROCESSOR generic)
add_compile_definitions(FORERUN_PORTABLE_ONLY)

# Older clangs do not define this, and memory.cpp needs it to give each buffer guarded ends.
add_compile_definitions(__SANITIZE_ADDRESS__=1)

# The runtime that atheris brings has no C++ part, which the checks of types need.
add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all
  -O1 -gline-tables-only)
# The kernels' loops say nothing about a file, and tracing their comparisons would take most of the time.
add_compile_options($<$<STREQUAL:$<TARGET_PROPERTY:NAME>,kernels_portable>:-fno-sanitize=fuzzer-no-link>)
