// llama.cpp's cache files: records of int32 with no header. docs/lookup.md gives the layout.
#pragma once

#include <span>
#include <vector>

#include "table.h"

namespace forerun::lookup {

Table unpack_llama_cpp(std::span<const uint8_t> file, uint32_t vocab_size, size_t max_bytes);
std::vector<uint8_t> pack_llama_cpp(const Table& table);

}  // namespace forerun::lookup
