cmake_minimum_required(VERSION 3.25)
project(Rondo VERSION 0.1.0 LANGUAGES CXX)

include(cmake/Options.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Library.cmake)

add_subdirectory(core)
add_subdirectory(kernels)
add_subdirectory(optim)
add_subdirectory(runtime)
add_subdirectory(models)
add_subdirectory(tools)

if(RONDO_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
