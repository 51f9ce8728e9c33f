nanobind_add_module(_lookup NOMINSIZE bindings.cpp index.cpp llama_cpp_file.cpp table.cpp tiers.cpp)
install(TARGETS _lookup LIBRARY DESTINATION forerun)
