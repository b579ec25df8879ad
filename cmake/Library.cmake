# rondo_expose(TARGET): lets TARGET, and whatever links it, include the current top-level folder as
# rondo/FOLDER/. A target sees only the folders that it links, which keeps dependencies one-way.
function(rondo_expose target)
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  set(root ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${root}/rondo)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/rondo/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${root}>)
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
  target_link_libraries(rondo_${folder} PRIVATE fmt::fmt)
  list(TRANSFORM arg_PUBLIC_HEADERS PREPEND ${folder}/)
  set_property(GLOBAL APPEND PROPERTY RONDO_PUBLIC_HEADERS ${arg_PUBLIC_HEADERS})
endfunction()
