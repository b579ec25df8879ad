# Rondo::rondo: librondo.so, from the objects of the folders' static libraries.
set(folders core kernels optim runtime models tools)
list(TRANSFORM folders REPLACE ".+" "$<TARGET_OBJECTS:rondo_\\0>" OUTPUT_VARIABLE objects)
add_library(rondo_shared SHARED ${objects})
add_library(Rondo::rondo ALIAS rondo_shared)
target_link_libraries(rondo_shared PRIVATE rondo_tools)  # for the libraries that those use
target_compile_features(rondo_shared INTERFACE cxx_std_20)

set(exports ${PROJECT_BINARY_DIR}/exports.map)
configure_file(${CMAKE_CURRENT_LIST_DIR}/exports.map.in ${exports} @ONLY)
# Its calls to itself are direct, as in a program.
target_link_options(rondo_shared PRIVATE LINKER:--version-script=${exports}
                                         LINKER:-Bsymbolic-functions)
# It is never unloaded, since oneTBB's threads and the CUDA runtime may outlive a dlclose.
target_link_options(rondo_shared PRIVATE LINKER:-z,nodelete)
if(NOT RONDO_SANITIZE)
  target_link_options(rondo_shared PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(rondo_shared PROPERTIES
  OUTPUT_NAME rondo
  EXPORT_NAME rondo
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINKER_LANGUAGE CXX
  LINK_DEPENDS ${exports})

# Its users see only the public headers, in a build as after installing.
get_property(public_headers GLOBAL PROPERTY RONDO_PUBLIC_HEADERS)
set(public_root ${PROJECT_BINARY_DIR}/include/public)
file(REMOVE_RECURSE ${public_root})
foreach(header IN LISTS public_headers)
  get_filename_component(folder ${header} DIRECTORY)
  file(MAKE_DIRECTORY ${public_root}/rondo/${folder})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${header} ${public_root}/rondo/${header} SYMBOLIC)
endforeach()
target_include_directories(rondo_shared INTERFACE $<BUILD_INTERFACE:${public_root}>)
