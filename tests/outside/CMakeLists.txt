# A user's project. `check` copies it out of the checkout, with tools/examples/finetune.cpp.
cmake_minimum_required(VERSION 3.25)
project(Outside LANGUAGES C CXX)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(Rondo GIT_REPOSITORY ${GIT_URL} GIT_TAG ${GIT_TAG})
  FetchContent_MakeAvailable(Rondo)
elseif(CHECKOUT)
  add_subdirectory(${CHECKOUT} rondo)
else()
  find_package(Rondo 0.1 REQUIRED)
endif()

get_directory_property(options COMPILE_OPTIONS)
if(options OR CMAKE_BUILD_TYPE OR CMAKE_CXX_STANDARD OR TARGET test_core)
  message(FATAL_ERROR "Rondo has changed this project's settings, or added its tests")
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wpedantic -Werror)
add_executable(from_cpp finetune.cpp)
target_link_libraries(from_cpp PRIVATE Rondo::rondo)
add_executable(from_c train.c)
target_link_libraries(from_c PRIVATE Rondo::rondo)
# Warnings are not given for system headers, which an installed Rondo's would otherwise be.
set_target_properties(from_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF NO_SYSTEM_FROM_IMPORTED ON)
