# rondo_expose(TARGET): lets TARGET, and whatever links it, include the current top-level folder as
# rondo/FOLDER/. A target sees only the folders that it links, which keeps dependencies one-way.
function(rondo_expose target)
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  set(root ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${root}/rondo)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/rondo/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${root}>)
endfunction()

# rondo_join_sources(TARGET): compiles a folder's sources together, since most of a file's time goes
# on the templates that all of them use. So their private names must differ. A large folder is cut
# by initials, so that a new file leaves the other groups as they are.
function(rondo_join_sources target)
  if(NOT RONDO_JOIN_SOURCES)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)  # it takes an included source for a header
    set_target_properties(${target} PROPERTIES UNITY_BUILD_CODE_BEFORE_INCLUDE
                          "#pragma GCC diagnostic ignored \"-Wsubobject-linkage\"")
  endif()
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "(^|/)(cpu|cuda|families)/[^/]*$|\\.cu$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    file(STRINGS ${source} stands_alone REGEX "^(#include <hwy/|#define [A-Z_]+$|using jinja::)")
    if(stands_alone)
      continue()
    endif()
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    file(GLOB neighbours ${folder}/*.cpp)
    list(LENGTH neighbours count)
    if(count GREATER 10)
      foreach(initials a-h i-p q-z)
        if(source MATCHES "/[${initials}][^/]*$")
          string(APPEND group _${initials})
        endif()
      endforeach()
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# rondo_library(PUBLIC_HEADERS ...): the target rondo_FOLDER, from every source under the current
# folder. Sources in a cuda/ folder need RONDO_CUDA; bench/, cli/ and examples/ hold programs, and
# mpi/ and parquet/ plug-ins.
# PUBLIC_HEADERS are the stable interface; all other headers are internal.
function(rondo_library)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" PUBLIC_HEADERS)
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp *.cu)
  list(FILTER sources EXCLUDE REGEX "^(bench|cli|examples|mpi|parquet)/")
  if(NOT RONDO_CUDA)
    list(FILTER sources EXCLUDE REGEX "^cuda/")
  endif()
  add_library(rondo_${folder} STATIC ${sources})
  rondo_expose(rondo_${folder})
  rondo_join_sources(rondo_${folder})
  target_link_libraries(rondo_${folder} PRIVATE fmt::fmt)
  list(TRANSFORM arg_PUBLIC_HEADERS PREPEND ${folder}/)
  set_property(GLOBAL APPEND PROPERTY RONDO_PUBLIC_HEADERS ${arg_PUBLIC_HEADERS})
endfunction()
