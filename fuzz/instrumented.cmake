# Included after project(). Sizes are checked before any kernel runs, so the portable set alone saves minutes of build.
set(FORERUN_X86_64 OFF)
set(FORERUN_AARCH64 OFF)
add_compile_definitions(FORERUN_PORTABLE_ONLY)

# The runtime that atheris brings has no C++ part, which the checks of types need.
add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all
  -O1 -gline-tables-only)
# The kernels' loops say nothing about a file, and tracing their comparisons would take most of the time.
add_compile_options($<$<STREQUAL:$<TARGET_PROPERTY:NAME>,kernels_portable>:-fno-sanitize=fuzzer-no-link>)
