# `cpack` makes a tarball and a .deb of what cmake/Install.cmake installs.
set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_NAME rondo)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Trains models far larger than GPU memory")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The rondo program, and the library with its C++ and C headers.")
set(CPACK_PACKAGE_CONTACT "Rondo's developers" CACHE STRING "The .deb's maintainer: Name <address>")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_STRIP_FILES ON)
set(CPACK_SOURCE_GENERATOR "")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)  # which also has it run ldconfig
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY "=")  # for C++ programs; see exports.map.in

set(flavour cpu)
set(recommended "")
if(RONDO_CURL)
  list(APPEND recommended ca-certificates)
endif()
if(RONDO_CUDA)
  set(flavour cuda${CUDAToolkit_VERSION_MAJOR})
  # Needed, but as dependencies they would shut out a toolkit that did not come through apt.
  set(release ${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  list(APPEND recommended cuda-cudart-${release} libcublas-${release})
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${CUDAToolkit_LIBRARY_DIR})
  if(RONDO_CUDNN)
    list(APPEND recommended libcudnn9-cuda-${CUDAToolkit_VERSION_MAJOR})
  endif()
endif()
list(JOIN recommended ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS)
set(CPACK_PACKAGE_FILE_NAME rondo-${PROJECT_VERSION}-${flavour}-${CMAKE_SYSTEM_PROCESSOR})

include(CPack)
