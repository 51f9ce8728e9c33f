nanobind_add_module(_lookup NOMINSIZE bindings.cpp index.cpp llama_cpp_file.cpp table.cpp tiers.cpp)
target_compile_features(_lookup PRIVATE cxx_std_20)
target_compile_options(_lookup PRIVATE -Wall -Wextra)
install(TARGETS _lookup LIBRARY DESTINATION forerun)
