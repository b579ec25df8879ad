# find_package(Rondo) gives the target Rondo::rondo.
include("${CMAKE_CURRENT_LIST_DIR}/RondoTargets.cmake")
