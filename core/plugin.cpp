#include "rondo/core/plugin.h"

#include <dlfcn.h>
#include <link.h>

#include "rondo/core/check.h"

namespace rondo {

namespace fs = std::filesystem;

fs::path own_file() {
  static const char kHere = 0;
  Dl_info info{};
  link_map* map = nullptr;
  const bool is_library =
      ::dladdr1(&kHere, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP) != 0 &&
      map->l_name[0] != '\0';
  std::error_code error;
  return fs::canonical(is_library ? map->l_name : "/proc/self/exe", error);
}

fs::path find_plugin(const std::string& name) {
  // Beside the library, or relative to the program in a build and in an installation.
  for (const char* folder : {".", "..", RONDO_LIBRARIES_FROM_PROGRAMS}) {
    fs::path path = own_file().parent_path() / folder / fmt::format("rondo/librondo_{}.so", name);
    if (std::error_code error; fs::exists(path, error)) return path;
  }
  return {};
}

void* load_from_plugin(const fs::path& plugin, const char* symbol) {
  void* library = ::dlopen(plugin.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* found = library != nullptr ? ::dlsym(library, symbol) : nullptr;
  if (found == nullptr)
    fail<Error>("cannot load a plug-in: {}. Build or install Rondo again.", ::dlerror());
  return found;
}

std::string load_library(const std::string& name, const std::string& folder) {
  const std::string in_folder = folder + '/' + name;
  for (const std::string& path : {name, in_folder}) {
    if (::dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL) != nullptr) return {};
  }
  return ::dlerror();
}

}  // namespace rondo
