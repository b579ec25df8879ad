# cmake -DROOT=FOLDER -DHEADERS=core/a.h,core/b.h -P CheckPublicHeaders.cmake
# Fails if one of HEADERS includes anything but the others and the C++ standard library, whose
# headers alone have neither a folder nor an extension, or the two that the C API needs.
cmake_minimum_required(VERSION 3.25)
string(REPLACE "," ";" headers "${HEADERS}")
foreach(header IN LISTS headers)
  if(NOT EXISTS "${ROOT}/${header}")
    message(SEND_ERROR "${header} is listed as a public header, but does not exist.")
    continue()
  endif()
  file(STRINGS "${ROOT}/${header}" lines REGEX "^[ \t]*#[ \t]*include" ENCODING UTF-8)
  foreach(line IN LISTS lines)
    if(line MATCHES "^#include <([a-z_]+|stddef\\.h|stdint\\.h)>")
      continue()
    endif()
    if(NOT line MATCHES "^#include \"rondo/([^\"]+)\"" OR NOT CMAKE_MATCH_1 IN_LIST headers)
      message(SEND_ERROR "${header} is public, so it may include only public headers and the "
                         "standard library, but has: ${line}")
    endif()
  endforeach()
endforeach()
