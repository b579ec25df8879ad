#pragma once

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

namespace rondo {

/// The library or the program that this code is in.
inline std::filesystem::path own_file() {
  static const char kHere = 0;
  Dl_info info{};
  link_map* map = nullptr;
  const bool is_library =
      ::dladdr1(&kHere, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP) != 0 &&
      map->l_name[0] != '\0';
  std::error_code error;
  return std::filesystem::canonical(is_library ? map->l_name : "/proc/self/exe", error);
}

}  // namespace rondo
